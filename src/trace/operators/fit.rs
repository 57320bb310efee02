//! Whether a step fits a budget with recomputation, and at what cost.

use std::fmt;

use super::estimate::Estimate;
use super::inspect::Operator;
use super::remat;
use crate::trace::saturate;
use crate::trace::text::{Bytes, Quoted};
use crate::{Error, OutOfMemory};

/// What it costs to fit a budget. See [`Estimate::fit`].
///
/// ```
/// let mut step = tensorheap::trace::TraceBuilder::new();
/// let x = step.argument("x", &[1000], "u8");
/// step.elementwise("relu", &[x]);
/// let fit = step.finish()?.estimate().fit(2000)?;
/// assert_eq!((fit.compute_ratio, fit.peak_bytes, fit.recomputations), (1.0, 2000, 0));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Fit {
    /// All compute, over the compute without a budget.
    pub compute_ratio: f64,
    /// The most that is resident at once.
    pub peak_bytes: u64,
    /// How often a value is evicted.
    pub evictions: u64,
    /// How often an operator runs again.
    pub recomputations: u64,
    /// Some operator has no `cost_ns`, and the bytes that it touches stand in.
    pub costs_from_bytes: bool,
    /// For each operator, the most that is resident while it and the recomputations for it run.
    pub resident_bytes: Vec<u64>,
}

/// Why a step does not fit a budget. See [`Estimate::fit`].
///
/// ```
/// let mut step = tensorheap::trace::TraceBuilder::new();
/// let x = step.argument("x", &[1000], "u8");
/// step.elementwise("relu", &[x]);
/// let trace = step.finish()?;
///
/// let shortfall = trace.estimate().fit(1500).unwrap_err();
/// assert_eq!((shortfall.operator.unwrap().name(), shortfall.needed_bytes), ("relu", Some(2000)));
/// assert_eq!(
///     tensorheap::Error::from(shortfall).to_string(),
///     "operator \"relu\" on line 2: out of memory: 2000 bytes requested, 1500 allowed",
/// );
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Shortfall<'a> {
    /// The operator that needs more. `None` if it is the results, which must all be resident at the end.
    pub operator: Option<Operator<'a>>,
    /// What it needs with all that can be evicted gone. `None` if it needs endless recomputation instead.
    pub needed_bytes: Option<u64>,
    /// The budget.
    pub budget_bytes: u64,
}

impl<'a> Estimate<'a> {
    /// Runs the step through the checkpointer, which evicts values to stay within the budget and
    /// recomputes them when they are needed. Arguments are never evicted.
    ///
    /// # Errors
    ///
    /// The [`Shortfall`], which `?` turns into an [`Error`].
    ///
    /// ```
    /// let mut step = tensorheap::trace::TraceBuilder::new();
    /// let mut kept = vec![step.argument("x", &[1000], "u8")];
    /// for layer in 0..16 {
    ///     kept.push(step.elementwise("tanh", &[kept[layer]]));
    /// }
    /// let mut gradient = kept.pop().unwrap();
    /// while let Some(activation) = kept.pop() {
    ///     let next = step.elementwise("tanh_backward", &[gradient, activation]);
    ///     step.del(&[gradient, activation]);
    ///     gradient = next;
    /// }
    /// let trace = step.finish()?;
    ///
    /// let estimate = trace.estimate();
    /// let fit = estimate.fit(estimate.peak_bytes() / 2)?;
    /// assert!(fit.peak_bytes <= 9000 && fit.compute_ratio > 1.0 && fit.compute_ratio < 1.5);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn fit(&self, budget_bytes: u64) -> Result<Fit, Shortfall<'a>> {
        self.fit_with(budget_bytes, |_| ())
    }

    /// Like [`fit`](Self::fit), and tells `progress` the number of operators done, which may start again
    /// from zero.
    pub(crate) fn fit_with(
        &self,
        budget_bytes: u64,
        mut progress: impl FnMut(usize),
    ) -> Result<Fit, Shortfall<'a>> {
        remat::run(self.trace, self.device, budget_bytes, &mut progress).map_err(|short| {
            let operator = (short.op < self.trace.len()).then(|| self.trace.operator(short.op));
            Shortfall { operator, needed_bytes: short.needed_bytes, budget_bytes }
        })
    }
}

impl Shortfall<'_> {
    fn place(&self) -> String {
        match self.operator {
            Some(operator) => format!("operator {} on line {}", Quoted(operator.name()), operator.line()),
            None => "keeping the results after the last operator".into(),
        }
    }
}

/// [`Error::OutOfMemory`], unless it was recomputation that had no end.
impl From<Shortfall<'_>> for Error {
    fn from(shortfall: Shortfall<'_>) -> Self {
        let Some(needed_bytes) = shortfall.needed_bytes else { return Self::other(shortfall.to_string()) };
        let (limit, place) = (Some(saturate(shortfall.budget_bytes)), Some(shortfall.place().into()));
        OutOfMemory { requested: saturate(needed_bytes), limit, place, ..OutOfMemory::default() }.into()
    }
}

impl fmt::Display for Shortfall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the budget of {} ({} bytes) cannot be met: ",
            Bytes(self.budget_bytes),
            self.budget_bytes
        )?;
        f.write_str(&self.place())?;
        match self.needed_bytes {
            Some(bytes) => {
                write!(f, " needs at least {} ({bytes} bytes), with all evicted that can be", Bytes(bytes))
            }
            None => f.write_str(" needs more, or else recomputation has no end in sight"),
        }
    }
}

impl std::error::Error for Shortfall<'_> {}
