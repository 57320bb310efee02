//! What can be cached, and how it is weighed.

use std::collections::{BTreeMap, HashMap};
use std::hash::{Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use smallvec::SmallVec;

use super::super::tally::{Block, block_of, overhead};
use crate::arena::{Account, Budget, Charge};
use crate::tensor::{AnyTensor, Element, Memory, STORAGE_OVERHEAD, Tensor};

/// What a load gives: a value that can say how much memory it keeps alive.
///
/// Tensors, numbers and strings are samples, and so are tuples, arrays, vectors, options and maps of
/// samples. For a type of your own, weigh each field that owns memory:
///
/// ```
/// use tensorheap::policy::dataset::{DatasetCache, Sample, Scale};
/// use tensorheap::tensor::Tensor;
///
/// struct Segmented {
///     image: Tensor<f32>,
///     mask: Tensor<bool>,
///     class: u32,
/// }
///
/// impl Sample for Segmented {
///     fn weigh(&self, scale: &mut Scale) {
///         self.image.weigh(scale);
///         self.mask.weigh(scale);
///     }
/// }
///
/// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&class| {
///     Ok(Segmented { image: Tensor::try_zeros(&[16, 16])?, mask: Tensor::try_zeros(&[16, 16])?, class })
/// });
/// assert_eq!(cache.get(&3)?.class, 3);
/// assert_eq!(cache.stats().held_bytes, 1024 + 256);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait Sample: Send + Sync + 'static {
    /// Puts on the scale what this value points to, but not the value itself.
    fn weigh(&self, scale: &mut Scale);
}

/// Adds up what a [`Sample`] keeps alive. A tensor weighs its whole storage, which counts once however
/// many tensors or samples share it.
#[derive(Debug, Default)]
pub struct Scale {
    own_bytes: usize,
    blocks: SmallVec<[Block; 2]>,
    /// Storage that this budget counts is left off, and so is what fits there if the scale `may_charge`.
    payer: Option<Budget>,
    may_charge: bool,
}

impl Scale {
    /// Adds memory that is the sample's alone, such as the buffer of another library's type.
    ///
    /// ```
    /// use tensorheap::policy::dataset::{Sample, Scale};
    ///
    /// struct Clip(std::collections::VecDeque<i16>);
    ///
    /// impl Sample for Clip {
    ///     fn weigh(&self, scale: &mut Scale) {
    ///         scale.add_bytes(self.0.capacity() * size_of::<i16>());
    ///     }
    /// }
    /// ```
    pub fn add_bytes(&mut self, bytes: usize) {
        self.own_bytes = self.own_bytes.saturating_add(bytes);
    }

    fn with(mut self, sample: &impl Sample) -> Self {
        sample.weigh(&mut self);
        self.blocks.sort_unstable();
        self.blocks.dedup();
        self
    }
}

/// The size of a few tensors' handles and a label.
const HANDLES_BYTES: usize = 1024;

/// What one kept sample keeps alive.
#[derive(Default)]
pub(super) struct Weight {
    /// Bytes that are the sample's or its entry's alone.
    pub(super) own_bytes: usize,
    /// Its bookkeeping, whether or not that counts.
    pub(super) books: usize,
    /// No two are the same.
    pub(super) blocks: SmallVec<[Block; 2]>,
    /// For the own bytes. A tensor's charge lives with its storage.
    charge: Option<Charge>,
}

impl Weight {
    /// An entry costs `entry_bytes` by itself, and stands beside the bookkeeping of the `others`.
    pub(super) fn of<V: Sample>(id: &impl Hash, sample: &V, others: usize, entry_bytes: usize) -> Self {
        let (Scale { own_bytes, blocks, .. }, mut id_bytes) = (Scale::default().with(sample), Length(0));
        id.hash(&mut id_bytes);
        // A few handles and labels are bookkeeping. A large value, or one that points to nothing, is the data itself.
        let is_data = size_of::<V>() > HANDLES_BYTES || (own_bytes == 0 && blocks.is_empty());
        let (data, handles) = if is_data { (size_of::<V>().max(1), 0) } else { (0, size_of::<V>()) };
        let headers = blocks.len() * (STORAGE_OVERHEAD + 3 * size_of::<Block>());
        let books = entry_bytes + handles + 2 * id_bytes.0 + headers;
        let own_bytes = own_bytes.saturating_add(data + overhead(others, books));
        Self { own_bytes, books, blocks, charge: None }
    }

    pub(super) fn bytes_where(&self, counts: impl Fn(Block) -> bool) -> usize {
        let counted = self.blocks.iter().filter(|&&block| counts(block));
        counted.fold(self.own_bytes, |sum, block| sum.saturating_add(block.1))
    }

    /// Has `budget` count the sample, if there is free room.
    pub(super) fn charge_if_free(&mut self, sample: &impl Sample, budget: &Budget) -> bool {
        let scale = |may_charge| Scale { payer: Some(budget.clone()), may_charge, ..Scale::default() };
        let unpaid =
            |may_charge| scale(may_charge).with(sample).blocks.iter().map(|block| block.1).sum::<usize>();
        // Judged first, since a tensor stays charged for as long as it lives.
        let fits = || self.blocks.is_empty() || (unpaid(false) <= budget.free_bytes() && unpaid(true) == 0);
        self.charge = budget.charge_if_free(self.own_bytes).filter(|_| fits());
        self.charge.is_some()
    }
}

/// Measures an id by what it hashes, which for strings and paths is their text.
struct Length(usize);

impl Hasher for Length {
    fn write(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}

impl<M: Memory + Send + Sync + 'static> Sample for AnyTensor<M> {
    fn weigh(&self, scale: &mut Scale) {
        let is_paid = if scale.may_charge { Account::cover_if_free } else { Account::counts_in };
        let is_unpaid = !scale.payer.iter().any(|payer| is_paid(self.storage().account(), payer));
        scale.blocks.extend((is_unpaid && self.storage_bytes() > 0).then(|| block_of(self)));
    }
}

impl<T: Element, M: Memory + Send + Sync + 'static> Sample for Tensor<T, M> {
    fn weigh(&self, scale: &mut Scale) {
        AnyTensor::weigh(self, scale);
    }
}

#[cfg(feature = "ndarray")]
impl<T: Element, D: ndarray::Dimension + 'static> Sample for ndarray::Array<T, D> {
    fn weigh(&self, scale: &mut Scale) {
        // An array that was sliced in place keeps all its elements, and only a copy can be asked how many.
        scale.add_bytes(self.clone().into_raw_vec_and_offset().0.len() * size_of::<T>());
    }
}

macro_rules! weightless {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn weigh(&self, _: &mut Scale) {}
        }
    )*};
}

weightless!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
weightless!(half::f16, half::bf16, f32, f64, bool, char, str, &'static str, ());

macro_rules! tuples {
    ($(($($field:tt $type:ident),*))*) => {$(
        impl<$($type: Sample),*> Sample for ($($type,)*) {
            fn weigh(&self, scale: &mut Scale) {
                $(self.$field.weigh(scale);)*
            }
        }
    )*};
}

tuples! {
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}

impl Sample for String {
    fn weigh(&self, scale: &mut Scale) {
        scale.add_bytes(self.capacity());
    }
}

impl Sample for PathBuf {
    fn weigh(&self, scale: &mut Scale) {
        scale.add_bytes(self.capacity());
    }
}

impl<T: Sample> Sample for Option<T> {
    fn weigh(&self, scale: &mut Scale) {
        self.as_slice().weigh(scale);
    }
}

impl<T: Sample> Sample for [T] {
    fn weigh(&self, scale: &mut Scale) {
        self.iter().for_each(|part| part.weigh(scale));
    }
}

impl<T: Sample, const N: usize> Sample for [T; N] {
    fn weigh(&self, scale: &mut Scale) {
        self.as_slice().weigh(scale);
    }
}

impl<T: Sample> Sample for Vec<T> {
    fn weigh(&self, scale: &mut Scale) {
        scale.add_bytes(self.capacity() * size_of::<T>());
        self.as_slice().weigh(scale);
    }
}

impl<T: Sample + ?Sized> Sample for Box<T> {
    fn weigh(&self, scale: &mut Scale) {
        scale.add_bytes(size_of_val::<T>(self));
        T::weigh(self, scale);
    }
}

/// Its bytes outside tensors count in each sample that shares it.
impl<T: Sample + ?Sized> Sample for Arc<T> {
    fn weigh(&self, scale: &mut Scale) {
        scale.add_bytes(size_of_val::<T>(self));
        T::weigh(self, scale);
    }
}

/// Implements it for a map that has `$slots` for its pairs.
macro_rules! maps {
    ($($map:ident<K, V $(, $hasher:ident)?>: $slots:expr;)*) => {$(
        impl<K: Sample, V: Sample $(, $hasher: Send + Sync + 'static)?> Sample for $map<K, V $(, $hasher)?> {
            fn weigh(&self, scale: &mut Scale) {
                scale.add_bytes($slots(self) * size_of::<(K, V)>());
                self.iter().for_each(|(key, value)| _ = (key.weigh(scale), value.weigh(scale)));
            }
        }
    )*};
}

maps! {
    // A node has room for eleven, and is about half full.
    BTreeMap<K, V>: |map: &Self| 11 * map.len().div_ceil(6);
    HashMap<K, V, S>: |map: &Self| map.capacity().div_ceil(7) * 8;
}
