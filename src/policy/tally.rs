//! What a policy keeps alive: storage, once however many entries share it, and the entries themselves.

use std::ops::Deref;

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::arena::Charge;
use crate::sync::atomic::Ordering::Relaxed;
use crate::tensor::{AnyTensor, Memory};

/// So much of a policy's bookkeeping is free. Then a limit of n tensors holds n of them, unless that is thousands. More
/// keeps that true for longer, and lets a policy exceed its limit by more.
const FREE_BOOKS: usize = 1 << 20;

/// What counts of a new entry's `bytes` of bookkeeping, beside the `books` of the others.
pub(super) fn overhead(books: usize, bytes: usize) -> usize {
    (books + bytes).saturating_sub(FREE_BOOKS).min(bytes)
}

/// A storage's identity and bytes.
pub(super) type Block = (u64, usize);

pub(super) fn block_of<M: Memory>(tensor: &AnyTensor<M>) -> Block {
    (tensor.storage().identity(), tensor.storage_bytes())
}

/// The entries `T` on each storage. `bytes` is the sum over the storages.
#[derive(Default)]
pub(super) struct Tally<T = ()> {
    pub(super) bytes: usize,
    sharers: HashMap<Block, SmallVec<[T; 1]>>,
}

impl<T: PartialEq> Tally<T> {
    pub(super) fn sharers(&self, block: Block) -> &[T] {
        self.sharers.get(&block).map_or(&[], |sharers| sharers)
    }

    pub(super) fn add(&mut self, block: Block, entry: T) {
        let sharers = self.sharers.entry(block).or_default();
        self.bytes += if sharers.is_empty() { block.1 } else { 0 };
        sharers.push(entry);
    }

    pub(super) fn remove(&mut self, block: Block, entry: T) {
        let sharers = self.sharers.get_mut(&block).expect("it was added");
        sharers.swap_remove(sharers.iter().position(|sharer| *sharer == entry).expect("it was added"));
        if sharers.is_empty() {
            self.sharers.remove(&block);
            self.bytes -= block.1;
            shrink(&mut self.sharers);
        }
    }
}

/// Keeps a table in proportion to its entries, whose charge pays for it.
pub(super) fn shrink<K: std::hash::Hash + Eq, V>(table: &mut HashMap<K, V>) {
    if table.capacity() > 4 * table.len().max(256) {
        table.shrink_to_fit();
    }
}

/// A tensor that a policy keeps.
pub(super) struct Kept<M: Memory> {
    tensor: AnyTensor<M>,
    /// Its entry's bookkeeping, and the charge for what counts of that.
    pub(super) books: (usize, Option<Charge>),
}

impl<M: Memory> Kept<M> {
    pub(super) fn new(tensor: AnyTensor<M>) -> Self {
        tensor.storage().marks().keepers.fetch_add(1, Relaxed);
        Self { tensor, books: (0, None) }
    }

    /// Whether its storage would be freed if every policy let go of it.
    pub(super) fn is_idle(&self) -> bool {
        self.storage_bytes() > 0 && self.storage().owners() == self.storage().marks().keepers.load(Relaxed)
    }
}

impl<M: Memory> Deref for Kept<M> {
    type Target = AnyTensor<M>;

    fn deref(&self) -> &AnyTensor<M> {
        &self.tensor
    }
}

impl<M: Memory> Drop for Kept<M> {
    fn drop(&mut self) {
        self.storage().marks().keepers.fetch_sub(1, Relaxed);
    }
}
