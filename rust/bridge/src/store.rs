//! PyTorch's store, as the engine's trait.

use crate::ffi::InterruptibleStore;

impl ucc_rs::Store for InterruptibleStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.write(&key.to_owned(), &value.to_vec(), false)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.write(&key.to_owned(), &value.to_vec(), true)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        let mut value = Vec::new();
        Ok(self.get(&key.to_owned(), &mut value)?.then_some(value))
    }

    fn interrupted(&self) -> bool {
        self.is_interrupted() == Ok(true)
    }
}
