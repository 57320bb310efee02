//! Storage that waits for its next user.

use std::ptr;

use super::{Device, Memory, Storage};
use crate::poison::{self, poison, unpoison};

/// While this lives, AddressSanitizer lets nobody touch the storage's bytes.
pub(crate) struct Parked<M: Memory> {
    /// Dropped before the storage.
    _poisoned: [Poisoned; poison::IS_SEEN as usize],
    storage: Storage<M>,
}

/// An address and a length.
struct Poisoned(usize, usize);

impl<M: Memory> Parked<M> {
    pub(crate) fn new(storage: Storage<M>) -> Self {
        let _poisoned = std::array::from_fn(|_| {
            let host_bytes = if storage.memory().device() == Device::Host { storage.bytes() } else { 0 };
            poison(ptr::without_provenance(storage.address() as usize), host_bytes);
            Poisoned(storage.address() as usize, host_bytes)
        });
        Self { _poisoned, storage }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.storage.bytes()
    }

    pub(crate) fn into_storage(self) -> Storage<M> {
        self.storage
    }
}

impl Drop for Poisoned {
    fn drop(&mut self) {
        unpoison(ptr::without_provenance(self.0), self.1);
    }
}
