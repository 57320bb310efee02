//! Where samples come from.

use std::hash::Hash;

use super::Sample;
use crate::Result;

/// What names a sample: an index, a string, a path. Every type with these bounds is one.
pub trait Id: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Id for K {}

/// A dataset: its ids, and how to load one sample. For a closure, see
/// [`DatasetOptions::build_fn`](super::DatasetOptions::build_fn).
///
/// ```
/// use tensorheap::policy::dataset::{DatasetCache, Source};
/// use tensorheap::tensor::Tensor;
///
/// struct Digits;
///
/// impl Source for Digits {
///     type Id = u32;
///     type Sample = (Tensor<f32>, u32);
///
///     fn ids(&self) -> impl Iterator<Item = u32> + Send {
///         0..100
///     }
///
///     fn len(&self) -> usize {
///         100
///     }
///
///     fn load(&self, id: &u32) -> tensorheap::Result<Self::Sample> {
///         Ok((Tensor::try_zeros(&[28, 28])?, id % 10))
///     }
/// }
///
/// let cache = DatasetCache::new(Digits, 1 << 20);
/// assert_eq!(cache.get(&42)?.1, 2);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "TensorCacheMixin")]
#[allow(clippy::len_without_is_empty, reason = "the cache never asks")]
pub trait Source: Send + Sync + 'static {
    /// What names a sample.
    type Id: Id;
    /// What a load gives.
    type Sample: Sample;

    /// Every id, in the order to preload them. A preload walks them once.
    fn ids(&self) -> impl Iterator<Item = Self::Id> + Send;

    /// How many ids there are: the total of a preload's progress.
    fn len(&self) -> usize;

    /// Loads one sample. Several threads may call it at once.
    ///
    /// # Errors
    ///
    /// Any: it goes to those who asked for the sample, and is not cached. [`Error::other`] wraps an
    /// error of your own.
    ///
    /// [`Error::other`]: crate::Error::other
    #[doc(alias = "_load_tensor_for_cache")]
    fn load(&self, id: &Self::Id) -> Result<Self::Sample>;
}

pub(super) type Ids<'a, K> = Box<dyn Iterator<Item = K> + Send + 'a>;

/// [`Source`] as a trait object, so that a cache made from a closure has a type that can be written.
pub(super) trait AnySource<K, V>: Send + Sync {
    fn ids(&self) -> Ids<'_, K>;
    fn len(&self) -> usize;
    fn load(&self, id: &K) -> Result<V>;
}

impl<S: Source> AnySource<S::Id, S::Sample> for S {
    fn ids(&self) -> Ids<'_, S::Id> {
        Box::new(Source::ids(self))
    }

    fn len(&self) -> usize {
        Source::len(self)
    }

    fn load(&self, id: &S::Id) -> Result<S::Sample> {
        Source::load(self, id)
    }
}

/// A list of ids and a closure.
pub(super) struct FnSource<K, F> {
    pub(super) ids: Vec<K>,
    pub(super) load: F,
}

impl<K: Id, V: Sample, F: Fn(&K) -> Result<V> + Send + Sync + 'static> Source for FnSource<K, F> {
    type Id = K;
    type Sample = V;

    fn ids(&self) -> impl Iterator<Item = K> + Send {
        self.ids.iter().cloned()
    }

    fn len(&self) -> usize {
        self.ids.len()
    }

    fn load(&self, id: &K) -> Result<V> {
        (self.load)(id)
    }
}
