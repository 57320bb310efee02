//! Recipes, and what they see when they run.

use std::fmt;

use super::super::contain;
use crate::tensor::{AnyTensor, DefaultMemory, Element, Memory, Tensor};
use crate::{Error, Result};

type Body<M> = dyn Fn(&Run<'_, M>) -> Result<AnyTensor<M>> + Send + Sync;

pub(super) struct Recipe<M: Memory> {
    pub(super) body: Box<Body<M>>,
    pub(super) seed: u64,
}

impl<M: Memory> Recipe<M> {
    pub(super) fn run(&self, inputs: &[AnyTensor<M>], is_replay: bool) -> Result<AnyTensor<M>> {
        contain(|| (self.body)(&Run { inputs, seed: self.seed, is_replay }))
    }
}

/// The seed of a checkpointer's `count`th recipe: SplitMix64, so that neighbours are unrelated.
pub(super) fn seed(count: u64) -> u64 {
    let mixed = count.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}

/// One run of a recipe: its inputs, and what it needs to give the same result every time.
///
/// ```
/// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
/// let checkpoints = Checkpointer::new(1024);
/// checkpoints.store("x", Tensor::full(&[4], 1.5f32), 1.0)?;
/// let wide = checkpoints.compute("wide", &["x"], 1.0, |run| run.input::<f32>(0)?.cast::<f64>())?;
/// assert_eq!(wide.sum(), 6.0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct Run<'a, M: Memory = DefaultMemory> {
    inputs: &'a [AnyTensor<M>],
    seed: u64,
    is_replay: bool,
}

impl<'a, M: Memory> Run<'a, M> {
    /// The input at `index`, as it was when the recipe was stored.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if there is no such input; [`Error::WrongDType`].
    pub fn input<T: Element>(&self, index: usize) -> Result<&'a Tensor<T, M>> {
        let count = self.inputs.len();
        let missing =
            || Error::InvalidArgument(format!("a recipe with {count} inputs asked for input {index}"));
        self.inputs.get(index).ok_or_else(missing)?.downcast_ref()
    }

    /// A seed for random numbers, such as a dropout mask: the same in every run of this recipe, and
    /// different for each recipe. It depends only on how many recipes the checkpointer got before.
    ///
    /// ```
    /// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
    /// let checkpoints = Checkpointer::new(8);
    /// let draw = |name| checkpoints.compute(name, &[], 1.0, |run| Tensor::try_full(&[], run.seed()));
    /// let first = draw("first")?.get(&[]);
    /// assert_ne!(draw("second")?.get(&[]), first); // evicts the first
    /// assert_eq!(checkpoints.get::<u64>("first")?.get(&[]), first);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Whether the recipe has run before. Side effects, such as updating running statistics, belong to the
    /// first run only.
    ///
    /// ```
    /// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
    /// let checkpoints = Checkpointer::new(1024);
    /// checkpoints.compute("y", &[], 1.0, |run| {
    ///     if !run.is_replay() {
    ///         println!("one more batch");
    ///     }
    ///     Tensor::<f32>::try_zeros(&[4])
    /// })?;
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn is_replay(&self) -> bool {
        self.is_replay
    }
}

impl<M: Memory> fmt::Debug for Run<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { inputs, seed, is_replay } = self;
        f.debug_struct("Run")
            .field("inputs", inputs)
            .field("seed", seed)
            .field("is_replay", is_replay)
            .finish()
    }
}
