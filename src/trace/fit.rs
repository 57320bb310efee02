//! Whether a step fits a budget with recomputation, and at what cost.

use std::fmt;

use super::estimate::Estimate;
use super::inspect::Operator;
use super::remat;
use super::text::{Bytes, Quoted};

/// What it costs to fit a budget. See [`Estimate::fit`].
///
/// ```
/// let mut step = tensorheap::trace::TraceBuilder::new();
/// let x = step.argument("x", &[1000], "u8");
/// step.elementwise("relu", &[x]);
/// let fit = step.finish()?.estimate().fit(2000, |_| ()).unwrap();
/// assert_eq!((fit.compute_ratio, fit.peak_bytes, fit.recomputations), (1.0, 2000, 0));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug)]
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
/// let shortfall = trace.estimate().fit(1500, |_| ()).unwrap_err();
/// assert_eq!((shortfall.operator.unwrap().name(), shortfall.needed_bytes), ("relu", Some(2000)));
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
    /// `progress` is called with the number of operators done. It may start again from zero.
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
    /// let fit = estimate.fit(estimate.peak_bytes() / 2, |_| ()).expect("half is enough");
    /// assert!(fit.peak_bytes <= 9000 && fit.compute_ratio > 1.0 && fit.compute_ratio < 1.5);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn fit(&self, budget_bytes: u64, mut progress: impl FnMut(usize)) -> Result<Fit, Shortfall<'a>> {
        match remat::run(self.trace, self.device, budget_bytes, &mut progress) {
            Ok(outcome) => Ok(Fit {
                compute_ratio: outcome.compute_ratio,
                peak_bytes: outcome.peak_bytes,
                evictions: outcome.evicted,
                recomputations: outcome.recomputed,
                costs_from_bytes: outcome.costs_from_bytes,
                resident_bytes: outcome.timeline,
            }),
            Err(remat::Shortfall { op, needed_bytes }) => {
                let operator = (op < self.trace.len()).then(|| self.trace.operator(op));
                Err(Shortfall { operator, needed_bytes, budget_bytes })
            }
        }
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
        match self.operator {
            Some(operator) => write!(f, "operator {} on line {}", Quoted(operator.name()), operator.line())?,
            None => f.write_str("keeping the results after the last operator")?,
        }
        match self.needed_bytes {
            Some(bytes) => {
                write!(f, " needs at least {} ({bytes} bytes), with all evicted that can be", Bytes(bytes))
            }
            None => f.write_str(" needs more, or else recomputation has no end in sight"),
        }
    }
}

impl std::error::Error for Shortfall<'_> {}
