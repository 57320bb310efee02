//! What a trainer has charged to its budget, and the error when that is too much.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::{Error, Result};
use tensorheap::arena::{Budget, Charge};

/// What memory that cannot be given back is for.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Weights,
    Gradients,
    Optimizer,
    BetweenBlocks,
}

const PURPOSES: [&str; 4] = ["weights", "gradients", "the optimizer", "tensors outside blocks"];

/// The smallest budget for a step is the most that `held` and one piece of work ever come to.
#[derive(Debug)]
pub struct Account {
    pub budget: Budget,
    held: [AtomicUsize; PURPOSES.len()],
    needed: AtomicUsize,
}

/// Bytes that are charged for a [`Purpose`] until this is dropped.
#[derive(Debug)]
pub struct Held {
    account: Arc<Account>,
    purpose: Purpose,
    charge: Charge,
}

impl Account {
    pub fn new(budget: Budget) -> Arc<Self> {
        Arc::new(Self { budget, held: Default::default(), needed: AtomicUsize::new(0) })
    }

    pub fn needed_bytes(&self) -> usize {
        self.needed.load(Relaxed)
    }

    /// What the limit leaves for graphs and for work.
    pub fn room(&self) -> usize {
        self.budget.limit_bytes().saturating_sub(self.held.iter().map(|bytes| bytes.load(Relaxed)).sum())
    }

    pub fn hold(self: &Arc<Self>, purpose: Purpose, bytes: usize) -> Result<Held> {
        let mut holds = self.hold_all(&[(purpose, bytes)])?;
        Ok(holds.remove(0))
    }

    /// Holds all the parts or none, so that an error has their sum.
    pub fn hold_all(self: &Arc<Self>, parts: &[(Purpose, usize)]) -> Result<Vec<Held>> {
        let named: Vec<_> =
            parts.iter().map(|&(purpose, bytes)| (PURPOSES[purpose as usize], bytes)).collect();
        self.check(&named)?;
        let hold = |&(purpose, bytes): &(Purpose, usize)| {
            let charge = self.charge(PURPOSES[purpose as usize], bytes, bytes)?;
            self.held[purpose as usize].fetch_add(bytes, Relaxed);
            Ok(Held { account: self.clone(), purpose, charge })
        };
        parts.iter().map(hold).collect()
    }

    /// Charges `needed` bytes for a piece of work, and as much beyond as can be had, up to `wanted`.
    pub fn charge(&self, work: &str, needed: usize, wanted: usize) -> Result<Charge> {
        self.check(&[(work, needed)])?;
        let mut margin = wanted.min(self.room()).saturating_sub(needed);
        loop {
            match self.budget.charge(needed + margin) {
                Ok(charge) => return Ok(charge),
                Err(_) if margin > 0 => margin /= 2,
                Err(cause) => {
                    let parts = self.describe(&[(work, needed)]);
                    return Err(Error::msg(format!("the shared budget has no room for {parts}: {cause}")));
                }
            }
        }
    }

    /// Fails if the limit could not take `more` beside what is held, whatever was given back.
    pub fn check(&self, more: &[(&str, usize)]) -> Result<()> {
        let total = self.parts(more).map(|(_, bytes)| bytes).fold(0, usize::saturating_add);
        let limit = self.budget.limit_bytes();
        self.needed.fetch_max(total, Relaxed);
        if total <= limit {
            return Ok(());
        }
        let (total, limit, parts) = (mebibytes(total), limit as f64 / MIB, self.describe(more));
        Err(Error::msg(format!("the step needs a budget of at least {total}, not {limit:.2} MiB: {parts}")))
    }

    fn parts<'a>(&self, more: &'a [(&'a str, usize)]) -> impl Iterator<Item = (&'a str, usize)> {
        let held = self.held.each_ref().map(|bytes| bytes.load(Relaxed));
        PURPOSES.into_iter().zip(held).chain(more.iter().copied())
    }

    fn describe(&self, more: &[(&str, usize)]) -> String {
        let mut parts: Vec<(&str, usize)> = Vec::new();
        for (name, bytes) in self.parts(more).filter(|&(_, bytes)| bytes > 0) {
            match parts.iter_mut().find(|(known, _)| *known == name) {
                Some((_, sum)) => *sum = sum.saturating_add(bytes),
                None => parts.push((name, bytes)),
            }
        }
        let parts = parts.into_iter().map(|(name, bytes)| format!("{} for {name}", mebibytes(bytes)));
        parts.collect::<Vec<_>>().join(", ")
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.account.held[self.purpose as usize].fetch_sub(self.charge.bytes(), Relaxed);
    }
}

const MIB: f64 = (1 << 20) as f64;

/// Rounds up, so that a budget of the printed size is enough.
fn mebibytes(bytes: usize) -> String {
    format!("{:.2} MiB", (bytes as f64 / MIB * 100.0).ceil() / 100.0)
}
