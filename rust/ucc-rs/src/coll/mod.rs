//! The collective algorithms, and the choice between them.

pub(crate) mod device;
pub(crate) mod hier;
pub(crate) mod internode;
pub(crate) mod intranode;
pub(crate) mod libucc;
