//! When a team that replaces Gloo must leave its ranks to the real one.
//!
//! Every such error has the kind [`ErrorKind::NeedsGloo`], and reaches every rank.

use super::io::Io;
use super::rendezvous::Rendezvous;
use super::store::{decode, encode, store_failed};
use super::tree;
use crate::base::error::{Error, ErrorKind, Result};

/// The global rank that was first found to run Gloo. It has no epoch, as rank 0 may be the one.
const CULPRIT_KEY: &str = "ucc_rs/on_gloo";

/// Where a rank of the real Gloo puts its addresses, before it waits for any other.
fn address_key(rank: usize) -> String {
    format!("0/{rank}")
}

impl<I: Io> Rendezvous<'_, I> {
    /// Marks an error that the real Gloo would not have had.
    pub(super) fn or_gloo(&self, error: Error) -> Error {
        match self.replaces_gloo {
            true => Error::new(ErrorKind::NeedsGloo, error.to_string()),
            false => error,
        }
    }

    /// Fails if a neighbour in the tree is forming the group on the real Gloo. This rank then joins
    /// it there, which its other neighbours see in turn, so no rank reads more than a few keys.
    pub(super) fn require_no_gloo(&self) -> Result<()> {
        let (store, me) = (self.io.store(), self.spec.rank);
        let has_address = |rank| Ok(store.get(&address_key(rank)).map_err(store_failed)?.is_some());
        for rank in tree::neighbours(me, self.spec.size) {
            // With an address of this rank's there too, they are an earlier group's.
            if has_address(rank)? && !has_address(me)? {
                let known = store.get(CULPRIT_KEY).map_err(store_failed)?;
                let culprit = known.map_or(Ok(self.spec.global(rank)), |bytes| decode(&bytes))?;
                store.set(CULPRIT_KEY, &encode(&culprit)).map_err(store_failed)?;
                let message = format!(
                    "rank {} replaces Gloo, but rank {culprit} does not. Give every rank ucc_rs and \
                     UCC_RS_REPLACE_GLOO=1, or see that rank's own warning.",
                    self.identity.global_rank
                );
                return Err(Error::new(ErrorKind::NeedsGloo, message));
            }
        }
        Ok(())
    }
}
