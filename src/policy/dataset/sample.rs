//! What can be cached, and how it is weighed.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use smallvec::SmallVec;

use super::weight::{Block, Weight};
use crate::arena::{Budget, Charge};
use crate::sync::Arc;
use crate::tensor::{AnyTensor, Element, Memory, Tensor};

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
    ///
    /// ```
    /// # use tensorheap::policy::dataset::{Sample, Scale};
    /// struct Tokens(Vec<u32>);
    ///
    /// impl Sample for Tokens {
    ///     fn weigh(&self, scale: &mut Scale) {
    ///         self.0.weigh(scale);
    ///     }
    /// }
    /// ```
    fn weigh(&self, scale: &mut Scale);
}

/// Adds up what a [`Sample`] keeps alive. A tensor weighs its whole storage, which counts once however
/// many tensors or samples share it.
///
/// ```
/// use tensorheap::policy::dataset::{Sample, Scale};
///
/// struct Captioned(tensorheap::tensor::Tensor<u8>, String);
///
/// impl Sample for Captioned {
///     fn weigh(&self, scale: &mut Scale) {
///         self.0.weigh(scale);
///         self.1.weigh(scale);
///     }
/// }
/// ```
#[derive(Debug, Default)]
pub struct Scale {
    own_bytes: usize,
    blocks: SmallVec<[Block; 2]>,
    /// The budget to charge each tensor to. The first that does not fit takes it away.
    adopter: Option<Budget>,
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
}

pub(super) fn weigh<V: Sample>(sample: &V) -> Weight {
    let mut scale = Scale::default();
    sample.weigh(&mut scale);
    // Were it free, there would be no bound on how many are kept.
    if scale.own_bytes == 0 && scale.blocks.is_empty() {
        scale.add_bytes(size_of::<V>().max(1));
    }
    Weight::new(scale.own_bytes, scale.blocks)
}

/// Has `budget` count the sample, if there is free room: each tensor until its storage is freed, and the
/// other bytes until the result is dropped.
pub(super) fn charge_if_free(sample: &impl Sample, weight: &Weight, budget: &Budget) -> Option<Charge> {
    let charge = budget.charge_if_free(weight.own_bytes)?;
    let mut scale = Scale { adopter: Some(budget.clone()), ..Scale::default() };
    sample.weigh(&mut scale);
    scale.adopter.and(Some(charge))
}

impl<M: Memory + Send + Sync + 'static> Sample for AnyTensor<M> {
    fn weigh(&self, scale: &mut Scale) {
        let storage = self.storage();
        if storage.bytes() > 0 {
            scale.blocks.push(Block { address: storage.address(), bytes: storage.bytes() });
            scale.adopter.take_if(|budget| !storage.charge_if_free(budget));
        }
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
        scale.add_bytes(self.len() * size_of::<T>());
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

impl<K: Sample, V: Sample> Sample for BTreeMap<K, V> {
    fn weigh(&self, scale: &mut Scale) {
        weigh_map(self, self.len(), scale);
    }
}

impl<K: Sample, V: Sample, S: Send + Sync + 'static> Sample for HashMap<K, V, S> {
    fn weigh(&self, scale: &mut Scale) {
        weigh_map(self, self.capacity(), scale);
    }
}

fn weigh_map<'a, K: Sample, V: Sample>(
    map: impl IntoIterator<Item = (&'a K, &'a V)>,
    slots: usize,
    scale: &mut Scale,
) {
    scale.add_bytes(slots * size_of::<(K, V)>());
    for (key, value) in map {
        key.weigh(scale);
        value.weigh(scale);
    }
}
