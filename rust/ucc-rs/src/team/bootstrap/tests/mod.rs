//! The protocol of forming, on a simulated cluster.

mod cluster;
mod faults;
mod forming;
mod rank;
mod scale;
