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

impl Purpose {
    pub fn name(self) -> &'static str {
        PURPOSES[self as usize]
    }
}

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

    /// A charge of no bytes, to be resized.
    pub fn nothing(&self) -> Charge {
        self.budget.charge(0).expect("no bytes always fit")
    }

    /// Holds no bytes yet.
    pub fn open(self: &Arc<Self>, purpose: Purpose) -> Held {
        Held { account: self.clone(), purpose, charge: self.nothing() }
    }

    pub fn hold(self: &Arc<Self>, purpose: Purpose, bytes: usize) -> Result<Held> {
        let mut held = self.open(purpose);
        held.grow(bytes).map(|()| held)
    }

    /// Makes `charge` the `needed` bytes of a piece of work, and as much beyond as can be had, up to `wanted`.
    pub fn fit(&self, charge: &mut Charge, work: &str, needed: usize, wanted: usize) -> Result<()> {
        self.check(&[(work, needed)])?;
        let mut margin = wanted.min(self.room()).saturating_sub(needed);
        while let Err(cause) = charge.resize(needed + margin) {
            if margin == 0 {
                return Err(self.crowded_out((work, needed), &cause));
            }
            margin /= 2;
        }
        Ok(())
    }

    fn crowded_out(&self, more: (&str, usize), cause: &tensorheap::Error) -> Error {
        Error::msg(format!("the shared budget has no room for {}: {cause}", self.describe(&[more])))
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

impl Held {
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let (account, more) = (&self.account, (self.purpose.name(), bytes));
        account.check(&[more])?;
        let total = self.charge.bytes().saturating_add(bytes);
        self.charge.resize(total).map_err(|cause| account.crowded_out(more, &cause))?;
        account.held[self.purpose as usize].fetch_add(bytes, Relaxed);
        Ok(())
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
