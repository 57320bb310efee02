//! Summing a stream of gradients in place.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Pool, PoolOptions, Pooled, require_measure};
use crate::arena::Holder;
use crate::tensor::{DType, DefaultMemory, Element, Float, Memory, Tensor};
use crate::{Error, Result};

/// What an [`Aggregator`] can sum in: `f32` or `f64`. Sealed.
///
/// ```compile_fail,E0277
/// let lossy = tensorheap::policy::Aggregator::<tensorheap::half::f16>::new();
/// ```
pub trait Accumulator: Float {}

impl Accumulator for f32 {}
impl Accumulator for f64 {}

/// Adds gradients of any element type into one accumulator of type `A`, each in one pass and in place. Its
/// memory does not grow with their number. The first gradient sets the shape.
///
/// ```
/// use tensorheap::{policy::Aggregator, tensor::Tensor};
///
/// let mut gradient = Aggregator::<f32>::new();
/// gradient.add_weighted(&Tensor::full(&[2], 1.0f32), 1.0)?; // the mean over 1 sample
/// gradient.add_weighted(&Tensor::full(&[2], 3.0f32), 3.0)?; // the mean over 3
/// assert_eq!(gradient.mean()?, Some(Tensor::full(&[2], 2.5)));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "StreamingGradientAggregator")]
pub struct Aggregator<A: Accumulator = f32, M: Memory = DefaultMemory> {
    /// `None` until the first gradient.
    sum: Option<Pooled<A, M>>,
    count: u64,
    total_weight: f64,
    pool: Pool<M>,
    /// Counts the bytes of `sum`.
    accumulators: Arc<Accumulators>,
}

/// An aggregator's figures.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AggregatorStats {
    /// Gradients since the last reset, those of merged aggregators included.
    pub count: u64,
    /// The sum of their weights.
    pub total_weight: f64,
    /// The size of the accumulator, or zero while there is none.
    pub accumulator_bytes: usize,
}

impl<A: Accumulator> Aggregator<A> {
    /// An empty aggregator in the default memory.
    pub fn new() -> Self {
        Self::new_in(DefaultMemory::default())
    }
}

impl<A: Accumulator> Default for Aggregator<A> {
    fn default() -> Self {
        Self::new()
    }
}

impl<A: Accumulator, M: Memory + Clone + Send + Sync + 'static> Aggregator<A, M> {
    /// An empty aggregator in `memory`, such as a device's.
    pub fn new_in(memory: M) -> Self {
        // With no idle bytes this pool only allocates: the memory underneath is what keeps pages warm.
        Self::drawing_on(Pool::with_options_in(PoolOptions::new().max_bytes(0), memory), Arc::default())
    }
}

impl<A: Accumulator, M: Memory + Clone> Aggregator<A, M> {
    pub(super) fn drawing_on(pool: Pool<M>, accumulators: Arc<Accumulators>) -> Self {
        Self { sum: None, count: 0, total_weight: 0.0, pool, accumulators }
    }

    /// Adds a gradient with weight 1.
    ///
    /// # Errors
    /// [`Error::Shape`] if its shape is not that of the first; [`Error::WrongDevice`] if it is on another
    /// device; [`Error::OutOfMemory`] for the accumulator. The aggregator is unchanged then.
    #[doc(alias = "add_gradient")]
    pub fn add<T: Element, N: Memory<Block = M::Block>>(&mut self, gradient: &Tensor<T, N>) -> Result<()> {
        self.add_weighted(gradient, 1.0)
    }

    /// Adds `weight` times a gradient. With weight 0 it is counted, but its elements are not read.
    ///
    /// # Errors
    /// As for [`Self::add`]; [`Error::InvalidArgument`] if `weight` is negative or not finite, or takes the
    /// total weight out of 1e-12 to 1e12 for `f32`, or 1e-100 to 1e100 for `f64`, where the sum could not keep the gradients.
    pub fn add_weighted<T: Element, N: Memory<Block = M::Block>>(
        &mut self,
        gradient: &Tensor<T, N>,
        weight: f64,
    ) -> Result<()> {
        self.absorb(gradient, weight.cast(), 1, weight)
    }

    /// Adds all that `other` was given, so that threads or ranks can each sum a part.
    ///
    /// # Errors
    /// As for [`Self::add`].
    pub fn merge<B: Accumulator, N: Memory<Block = M::Block>>(
        &mut self,
        other: &Aggregator<B, N>,
    ) -> Result<()> {
        other.sum.as_ref().map_or(Ok(()), |sum| self.absorb(sum, 1u8.cast(), other.count, other.total_weight))
    }

    /// As [`Self::merge`], for a [`sum`](Self::sum) that came from another process or device, with the
    /// [count and total weight](AggregatorStats) behind it.
    ///
    /// # Errors
    /// As for [`Self::add_weighted`].
    ///
    /// ```
    /// # use tensorheap::{policy::Aggregator, tensor::Tensor};
    /// let mut whole = Aggregator::<f32>::new();
    /// whole.merge_sum(&Tensor::full(&[], 12.0f32), 2, 4.0)?;
    /// assert_eq!(whole.mean()?, Some(Tensor::full(&[], 3.0)));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn merge_sum<T: Element, N: Memory<Block = M::Block>>(
        &mut self,
        sum: &Tensor<T, N>,
        count: u64,
        total_weight: f64,
    ) -> Result<()> {
        self.absorb(sum, 1u8.cast(), count, total_weight)
    }

    fn absorb<T: Element, N: Memory<Block = M::Block>>(
        &mut self,
        source: &Tensor<T, N>,
        factor: A,
        count: u64,
        weight: f64,
    ) -> Result<()> {
        let total_weight = self.total_weight + require_measure("weight", weight)?;
        // Weights get a third of the exponent's range. Beyond it, ordinary gradients would vanish or overflow in the sum.
        let most = if A::DTYPE == DType::F32 { 1e12 } else { 1e100 };
        if total_weight != 0.0 && !(1.0 / most..=most).contains(&total_weight) {
            let range = format!("{:e} to {most:e} for a sum in {}", 1.0 / most, A::DTYPE);
            let message =
                format!("the total weight must be from {range}, not {total_weight:e}: scale the weights");
            return Err(Error::InvalidArgument(message));
        }
        let add_to =
            |sum: &mut Pooled<A, M>| if weight > 0.0 { sum.add_scaled(factor, source) } else { Ok(()) };
        match &mut self.sum {
            Some(sum) if sum.shape() != source.shape() => {
                let (expected, found) = (sum.shape(), source.shape());
                let message = format!("expected a gradient of shape {expected:?}, found {found:?}");
                return Err(Error::Shape(message));
            }
            Some(sum) => {
                // A clone of an earlier `sum()` keeps its values.
                if !sum.is_unique() {
                    *sum = copy(&self.pool, sum)?;
                }
                add_to(sum)?;
            }
            None => {
                let mut sum = self.pool.zeros(source.shape())?;
                add_to(&mut sum)?;
                self.accumulators.0.fetch_add(sum.storage_bytes(), Relaxed);
                self.sum = Some(sum);
            }
        }
        (self.count, self.total_weight) = (self.count.saturating_add(count), total_weight);
        Ok(())
    }

    /// The weighted mean so far, as a new tensor, or `None` while the total weight is zero.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], or the device's error.
    #[doc(alias = "finalize")]
    pub fn mean(&self) -> Result<Option<Tensor<A, M>>> {
        let Some(sum) = self.sum.as_ref().filter(|_| self.total_weight > 0.0) else { return Ok(None) };
        let mut mean = copy(&self.pool, sum)?;
        mean.divide(self.total_weight)?;
        Ok(Some(mean.keep()))
    }
}

impl<A: Accumulator, M: Memory> Aggregator<A, M> {
    /// The weighted sum so far, with no copy, or `None` before the first gradient.
    pub fn sum(&self) -> Option<&Tensor<A, M>> {
        self.sum.as_deref()
    }

    /// False if an infinity or a NaN has come in since the last reset, or the sum has overflowed. Either stays
    /// in the sum, so this reads the sum once, and adding pays nothing for it.
    ///
    /// # Errors
    /// The device's error.
    pub fn is_finite(&self) -> Result<bool> {
        self.sum().map_or(Ok(true), Tensor::all_finite)
    }

    /// Forgets all gradients and their shape, and gives the accumulator back.
    pub fn reset(&mut self) {
        self.accumulators.0.fetch_sub(self.stats().accumulator_bytes, Relaxed);
        (self.sum, self.count, self.total_weight) = (None, 0, 0.0);
    }

    /// The figures now.
    #[doc(alias = "get_stats")]
    pub fn stats(&self) -> AggregatorStats {
        let accumulator_bytes = self.sum().map_or(0, |sum| sum.storage_bytes());
        AggregatorStats { count: self.count, total_weight: self.total_weight, accumulator_bytes }
    }
}

fn copy<A: Element, M: Memory + Clone>(pool: &Pool<M>, source: &Tensor<A, M>) -> Result<Pooled<A, M>> {
    let mut copy = pool.get(source.shape())?;
    copy.copy_from(source)?;
    Ok(copy)
}

impl<A: Accumulator, M: Memory> Drop for Aggregator<A, M> {
    fn drop(&mut self) {
        self.reset();
    }
}

impl<A: Accumulator, M: Memory> fmt::Debug for Aggregator<A, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Aggregator").field(&self.sum()).field(&self.stats()).finish()
    }
}

/// The bytes of a manager's accumulators. It is registered only to be named when memory runs out.
#[derive(Default)]
pub(super) struct Accumulators(AtomicUsize);

impl Holder for Accumulators {
    fn name(&self) -> &str {
        "gradient aggregation"
    }

    fn held_bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}
