//! Cuts a table into pieces that fit a packet, and puts them together again.

use std::collections::VecDeque;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::store::encode;
use crate::transport::control::Piece;
use crate::transport::local::socket::MAX_PACKET;

/// The rest of a packet is for the headers around the piece.
const PIECE_BYTES: usize = MAX_PACKET - 256;

pub(super) fn cut(table: &impl Serialize, mut send: impl FnMut(Piece)) {
    let bytes = encode(table);
    let count = bytes.len().div_ceil(PIECE_BYTES).max(1);
    for nth in 0..count {
        let bytes = bytes[nth * PIECE_BYTES..bytes.len().min((nth + 1) * PIECE_BYTES)].to_vec();
        send(Piece { bytes, is_last: nth + 1 == count });
    }
}

/// What has come from one neighbour.
#[derive(Default)]
pub(super) struct Assembly {
    whole: VecDeque<Vec<u8>>,
    partial: Vec<Vec<u8>>,
}

impl Assembly {
    pub(super) fn push(&mut self, Piece { bytes, is_last }: Piece) {
        self.partial.push(bytes);
        if is_last {
            self.whole.push_back(std::mem::take(&mut self.partial).concat());
        }
    }

    /// The oldest table that has come whole.
    pub(super) fn take<T: DeserializeOwned>(&mut self) -> Option<postcard::Result<T>> {
        self.whole.pop_front().map(|bytes| postcard::from_bytes(&bytes))
    }
}
