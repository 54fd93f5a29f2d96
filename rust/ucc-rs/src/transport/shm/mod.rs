//! Shared memory between the ranks of one host.
//!
//! For each team a rank owns one [`Segment`], which its neighbours map. Collectives use the
//! segment's two slots through a [`Slots`], and messages use its [`Rings`].

mod flag;
pub(crate) mod ring;
pub(crate) mod rounds;
pub(crate) mod slots;
pub(crate) mod team;
