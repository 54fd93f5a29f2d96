//! What every layer may use: errors, element types, settings, counters and process-wide state.

pub(crate) mod caches;
pub(crate) mod counter;
pub(crate) mod dtype;
pub(crate) mod error;
pub(crate) mod fork;
pub(crate) mod host_map;
pub(crate) mod id;
pub(crate) mod interpreter;
pub(crate) mod settings;
pub(crate) mod signals;
pub(crate) mod tuner;
