//! Shared memory between the ranks of one host.
//!
//! For each team a rank owns one [`Segment`], which its neighbours map. Collectives use the
//! segment's two slots through a [`Board`], and messages use its [`Rings`].

mod board;
mod courier;
mod flag;
mod host;
mod ring;
mod segment;

pub(crate) use board::Board;
pub(crate) use host::{DEVICE_ENTRY, Host, Layout, Neighbour, Topic};
pub(crate) use ring::{FRAME_HEADER, Rings};
pub(crate) use segment::{HUGE_PAGE, Segment, map_shared};
