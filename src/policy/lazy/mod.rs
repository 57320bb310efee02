//! A tensor that is computed on first use.

mod roster;
mod slot;

use std::sync::Arc;
use std::{fmt, ptr};

use roster::Cached;
pub(super) use roster::Roster;
use slot::{Entry, Slot, Waits};

use super::contain;
use crate::tensor::{DefaultMemory, Element, Memory, Tensor};
use crate::{Error, Result};

static WAITS: Waits = Waits::new(Vec::new());

thread_local! {
    /// Its address identifies the thread.
    static THREAD: u8 = const { 0 };
}

/// A tensor that is computed once, on first use, however many threads ask.
///
/// One from [`Manager::lazy`](super::Manager::lazy) also counts against the manager's limit. Under pressure
/// it is dropped, unless it is in use, and computed again when it is next asked for.
///
/// ```
/// use tensorheap::{policy::Lazy, tensor::Tensor};
///
/// let mask = Lazy::new(|| Tensor::try_from_fn(&[4, 4], |i| i % 4 <= i / 4));
/// assert!(!mask.is_computed());
/// assert_eq!(mask.get()?.sum(), 10);
/// assert!(mask.is_computed());
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "LazyGradient")]
pub struct Lazy<T: Element, M: Memory = DefaultMemory> {
    slot: Arc<Slot<Cached<M>>>,
    recipe: Box<dyn Fn() -> Result<Tensor<T, M>> + Send + Sync>,
    /// Where the value is listed for dropping, and what computing it costs.
    managed: Option<(Arc<Roster<M>>, f64)>,
}

impl<T: Element, M: Memory + Clone> Lazy<T, M> {
    /// A value that `recipe` will compute. It stays until it is cleared.
    ///
    /// ```
    /// # use tensorheap::{policy::Lazy, tensor::Tensor};
    /// let never_needed = Lazy::new(|| Tensor::<f32>::try_zeros(&[1 << 30]));
    /// ```
    pub fn new(recipe: impl Fn() -> Result<Tensor<T, M>> + Send + Sync + 'static) -> Self {
        Self { slot: Arc::new(Slot::new()), recipe: Box::new(recipe), managed: None }
    }

    pub(super) fn listed_in(self, roster: Arc<Roster<M>>, cost: f64) -> Self {
        Self { managed: Some((roster, cost)), ..self }
    }

    /// The value. One thread computes it while the others wait; if that fails, the next one tries.
    ///
    /// # Errors
    /// The recipe's own; [`Error::Panicked`] if it panics; [`Error::Cycle`] if it needs this value, even by way
    /// of other lazy values on other threads; [`Error::OutOfMemory`] if the result does not fit the budget.
    ///
    /// ```
    /// # use tensorheap::{Error, policy::Lazy};
    /// let broken = Lazy::<f32>::new(|| Err(Error::other("not today")));
    /// assert!(broken.get().is_err() && !broken.is_computed());
    /// ```
    pub fn get(&self) -> Result<Tensor<T, M>> {
        let thread = THREAD.with(|byte| ptr::from_ref(byte).addr());
        let turn = match self.slot.enter(thread, &WAITS, |cached| cached.tensor.clone()) {
            Entry::Ready(tensor) => return tensor.downcast(),
            Entry::Turn(turn) => turn,
            Entry::Cycle => return Err(Error::Cycle),
        };
        let tensor = contain(&self.recipe)?;
        turn.finish(match &self.managed {
            Some((roster, cost)) => roster.list(tensor.clone().into(), *cost, &self.slot)?,
            None => Cached::unlisted(tensor.clone().into()),
        });
        Ok(tensor)
    }

    /// Whether the value is there. This never waits for a computation.
    ///
    /// ```
    /// # use tensorheap::{policy::Lazy, tensor::Tensor};
    /// assert!(!Lazy::new(|| Tensor::<f32>::try_zeros(&[4])).is_computed());
    /// ```
    pub fn is_computed(&self) -> bool {
        self.slot.peek(|_| ()).is_some()
    }

    /// Drops the value, so that the next [`get`](Self::get) computes it again. A computation that is under
    /// way still answers its caller, but its result is not kept.
    ///
    /// ```
    /// # use tensorheap::{policy::Lazy, tensor::Tensor};
    /// let lazy = Lazy::new(|| Tensor::<f32>::try_zeros(&[4]));
    /// lazy.get()?;
    /// lazy.clear();
    /// assert!(!lazy.is_computed());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "clear_cache")]
    pub fn clear(&self) {
        drop(self.slot.clear());
    }
}

impl<T: Element, M: Memory> fmt::Debug for Lazy<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lazy").field(&self.slot.peek(|cached| format!("{:?}", cached.tensor))).finish()
    }
}
