//! candle's tensors as samples of tensorheap's dataset cache.

use std::ops::Deref;

use candle_core::Result;
use tensorheap::policy::dataset::{Sample, Scale};

use crate::{Tensors, storage};

/// What candle allocates for each tensor beside its elements: two shared headers, a shape and strides.
const HEADER_BYTES: usize = 320;

/// Tensors that a [dataset cache](tensorheap::policy::dataset) can weigh. It dereferences to them.
///
/// [`Trainer::dataset`](crate::Trainer::dataset) makes these by itself. Make your own to choose the cache's
/// options, or to keep other values beside the tensors:
///
/// ```
/// use candle_core::{Device, Tensor};
/// use tensorheap::{Error, policy::dataset::DatasetOptions};
/// use tensorheap_candle::Cached;
///
/// let cache = DatasetOptions::new().max_bytes(1 << 20).build_fn(0..100, |&id: &u32| {
///     let tokens = Tensor::arange(0, id, &Device::Cpu).and_then(Cached::new).map_err(Error::other)?;
///     Ok((tokens, format!("sample {id}")))
/// });
/// assert_eq!(cache.get(&7)?.0.dims(), [7]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cached<T> {
    tensors: T,
    bytes: usize,
}

impl<T: Tensors> Cached<T> {
    /// Copies each tensor that might keep more than its own elements alive: a view, or part of a graph.
    ///
    /// # Errors
    /// If a copy fails.
    pub fn new(tensors: T) -> Result<Self> {
        let mut bytes = 0;
        let tensors = tensors.map_tensors(&mut |tensor| {
            bytes += storage::dense_bytes(tensor) + HEADER_BYTES;
            let stands_alone = storage::is_compact(tensor) && !tensor.track_op();
            if stands_alone { Ok(tensor.clone()) } else { storage::copy(tensor) }
        })?;
        Ok(Self { tensors, bytes })
    }
}

impl<T> Deref for Cached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.tensors
    }
}

impl<T: Send + Sync + 'static> Sample for Cached<T> {
    fn weigh(&self, scale: &mut Scale) {
        scale.add_bytes(self.bytes);
    }
}
