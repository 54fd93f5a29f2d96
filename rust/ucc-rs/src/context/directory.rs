//! What this process has learnt of other processes. It serves every later team.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::base::id::ProcessId;
use crate::transport::local::listener::Address;
use crate::transport::local::socket::Domain;

/// What stays true of a process for as long as its context lives.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) address: Address,
    pub(crate) domain: Domain,
    pub(crate) host: String,
    pub(crate) pid: u32,
    /// `None` until a team has needed it.
    pub(crate) ucx: Option<UcxAddress>,
}

/// `Network::address`, which all teams share.
#[derive(Clone)]
pub(crate) struct UcxAddress(pub(crate) Arc<[u8]>);

// serde would copy the bytes one at a time, and addresses are most of what a large team sends.
impl Serialize for UcxAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for UcxAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl de::Visitor<'_> for Bytes {
            type Value = UcxAddress;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a UCX address")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<UcxAddress, E> {
                Ok(UcxAddress(bytes.into()))
            }
        }
        deserializer.deserialize_bytes(Bytes)
    }
}

#[derive(Default)]
pub(crate) struct Directory(Mutex<HashMap<ProcessId, Arc<Process>>>);

impl Directory {
    pub(crate) fn get(&self, id: ProcessId) -> Option<Arc<Process>> {
        self.0.lock().get(&id).cloned()
    }

    /// An entry is replaced only to gain a UCX address.
    pub(crate) fn extend(&self, processes: &[Arc<Process>]) {
        let mut known = self.0.lock();
        for process in processes {
            let entry = known.entry(process.address.id).or_insert_with(|| process.clone());
            if entry.ucx.is_none() && process.ucx.is_some() {
                *entry = process.clone();
            }
        }
    }
}
