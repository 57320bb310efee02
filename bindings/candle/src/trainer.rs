//! A model under a budget: what lasts from step to step.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, Var, bail};
use tensorheap::arena::Budget;
use tensorheap::policy::dataset::{DatasetCache, DatasetOptions, Id};

use crate::account::{Account, Held, Purpose};
use crate::forecast::Stage;
use crate::graph::Shelf;
use crate::storage::{Storages, dense_bytes};
use crate::{Cached, Mean, Tape, Tensors, lock};

/// What an optimizer allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptimizerMemory {
    states: usize,
    temporaries: usize,
}

impl OptimizerMemory {
    /// `candle_nn::AdamW`, whose update of a variable keeps every intermediate result.
    pub const ADAMW: Self = Self::new(2, 14);
    /// `candle_nn::SGD`.
    pub const SGD: Self = Self::new(0, 2);

    /// One that keeps `states` copies of every variable, and makes `temporaries` more of the one that it updates.
    pub const fn new(states: usize, temporaries: usize) -> Self {
        Self { states, temporaries }
    }
}

/// What a [`Trainer`] should know of a model beside its trained variables.
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
/// use tensorheap_candle::{Budget, OptimizerMemory, TrainerOptions};
///
/// let base = Tensor::zeros((256, 256), DType::F32, &Device::Cpu)?;
/// let adapter = Var::zeros((256, 4), DType::F32, &Device::Cpu)?;
/// let options = TrainerOptions::new().frozen([base]).optimizer(OptimizerMemory::SGD);
/// assert!(options.clone().build(&Budget::new(1 << 18), [adapter.clone()]).is_err());
/// assert!(options.build(&Budget::new(1 << 20), [adapter]).is_ok());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TrainerOptions {
    frozen: Vec<Tensor>,
    buffers: Vec<Var>,
    optimizer: OptimizerMemory,
    allow_unused: bool,
}

impl Default for TrainerOptions {
    fn default() -> Self {
        Self {
            frozen: Vec::new(),
            buffers: Vec::new(),
            optimizer: OptimizerMemory::ADAMW,
            allow_unused: false,
        }
    }
}

impl TrainerOptions {
    /// The defaults: every weight is trained, by AdamW.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds weights that are not trained, so that they count. If they are variables, their gradients are not kept.
    pub fn frozen(mut self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        self.frozen.extend(tensors);
        self
    }

    /// Adds variables that the forward pass itself updates, such as a batch norm's running statistics. They need
    /// no gradient, even if they are among the trained ones, and what a recomputation or a failed step wrote to
    /// them is undone.
    pub fn buffers(mut self, variables: impl IntoIterator<Item = Var>) -> Self {
        self.buffers.extend(variables);
        self
    }

    /// What to set aside for the optimizer.
    pub fn optimizer(mut self, memory: OptimizerMemory) -> Self {
        self.optimizer = memory;
        self
    }

    /// Lets trained variables go without a gradient, as experts do that no token was routed to. By default that
    /// is an error, because it is the only sign of an operator that has no backward pass.
    pub fn allow_unused(mut self, allow: bool) -> Self {
        self.allow_unused = allow;
        self
    }

    /// Charges the weights, their gradients and the optimizer to `budget`, for as long as the trainer lives.
    ///
    /// # Errors
    /// If they do not fit.
    pub fn build(self, budget: &Budget, variables: impl IntoIterator<Item = Var>) -> Result<Trainer> {
        let variables: Vec<_> = variables.into_iter().chain(self.buffers.iter().cloned()).collect();
        let buffers: HashSet<_> = self.buffers.iter().map(|buffer| buffer.id()).collect();
        let trained =
            variables.iter().filter(|each| each.dtype().is_float() && !buffers.contains(&each.id()));
        let trained: HashMap<_, _> = trained.map(|variable| (variable.id(), variable.clone())).collect();
        let sizes = || trained.values().map(|variable| dense_bytes(variable));

        let mut weights = Storages::default();
        let variable_bytes = weights.add(variables.iter().map(Var::as_tensor));
        let frozen_bytes = weights.add(&self.frozen);
        // A mean, a tape and its backward pass each take a snapshot.
        let snapshot_bytes = 3 * self.buffers.iter().map(|buffer| dense_bytes(buffer)).sum::<usize>();
        let update_bytes = sizes().max().unwrap_or(0).saturating_mul(self.optimizer.temporaries);
        let account = Account::new(budget.clone());
        let lasting = [
            (Purpose::Weights, variable_bytes + frozen_bytes + snapshot_bytes),
            (Purpose::Gradients, sizes().sum()),
            (Purpose::Optimizer, sizes().sum::<usize>().saturating_mul(self.optimizer.states)),
        ];
        // The update's temporaries have to fit, but have their turn only after a backward pass.
        let parts = lasting.into_iter().chain([(Purpose::Optimizer, update_bytes)]);
        account.check(&parts.map(|(purpose, bytes)| (purpose.name(), bytes)).collect::<Vec<_>>())?;
        let held = lasting.into_iter().map(|(purpose, bytes)| account.hold(purpose, bytes));
        let held = held.collect::<Result<_>>()?;
        let shelf = Arc::<Shelf>::default();
        budget.register(&shelf);
        Ok(Trainer {
            account,
            shelf,
            weights,
            frozen_bytes,
            trained,
            buffers: self.buffers,
            allow_unused: self.allow_unused,
            _held: held,
            update_bytes,
            update: Mutex::default(),
            last_pass: Mutex::default(),
            blocks: AtomicU64::new(0),
            recomputations: AtomicU64::new(0),
        })
    }
}

/// Keeps the training steps of one model within a [`Budget`]. The [crate's page](crate) has an example.
///
/// It counts one set of gradients, so drop those of a step before you start the next.
pub struct Trainer {
    pub(crate) account: Arc<Account>,
    pub(crate) shelf: Arc<Shelf>,
    pub(crate) weights: Storages,
    pub(crate) frozen_bytes: usize,
    pub(crate) trained: HashMap<TensorId, Var>,
    pub(crate) buffers: Vec<Var>,
    allow_unused: bool,
    _held: Vec<Held>,
    update_bytes: usize,
    /// Room for the optimizer's step, from the end of a backward pass until the next tape.
    update: Mutex<Vec<Held>>,
    pub(crate) last_pass: Mutex<Arc<Vec<Stage>>>,
    pub(crate) blocks: AtomicU64,
    pub(crate) recomputations: AtomicU64,
}

/// A [`Trainer`]'s figures, since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrainerStats {
    /// Blocks that were run forward.
    pub blocks: u64,
    /// Those that were run again, because their graphs had been dropped.
    pub recomputations: u64,
    /// The smallest budget that all steps so far would fit. Once one has been refused, it is above the limit.
    pub needed_bytes: usize,
}

impl Trainer {
    /// A trainer with the default [options](TrainerOptions): `variables` are all the weights, and AdamW trains
    /// them.
    ///
    /// # Errors
    /// If the weights, their gradients and the optimizer do not fit.
    pub fn new(budget: &Budget, variables: impl IntoIterator<Item = Var>) -> Result<Self> {
        TrainerOptions::new().build(budget, variables)
    }

    /// Starts a forward pass.
    ///
    /// # Errors
    /// If the model's buffers cannot be copied.
    pub fn tape(&self) -> Result<Tape<'_>> {
        lock(&self.update).clear();
        Tape::new(self)
    }

    /// Starts a step of several micro-batches.
    ///
    /// # Errors
    /// If the model's buffers cannot be copied.
    pub fn mean(&self) -> Result<Mean<'_>> {
        Mean::new(self)
    }

    /// A cache of what `load` gives for each id. It takes the room that training leaves in the budget, and gives
    /// it back before any graph is dropped. For other options, see [`Cached`].
    pub fn dataset<K: Id, T: Tensors + Send + Sync + 'static>(
        &self,
        ids: impl IntoIterator<Item = K>,
        load: impl Fn(&K) -> Result<T> + Send + Sync + 'static,
    ) -> DatasetCache<K, Cached<T>> {
        let options = DatasetOptions::new().budget(self.account.budget.clone());
        options.build_fn(ids, move |id| load(id).and_then(Cached::new).map_err(tensorheap::Error::other))
    }

    /// The figures now.
    pub fn stats(&self) -> TrainerStats {
        TrainerStats {
            blocks: self.blocks.load(Relaxed),
            recomputations: self.recomputations.load(Relaxed),
            needed_bytes: self.account.needed_bytes(),
        }
    }

    /// Checks a step's gradients, and makes room for the optimizer. `held` is for them, and lasts as long.
    pub(crate) fn hand_over(&self, gradients: GradStore, held: Held) -> Result<GradStore> {
        let unused = self.trained.values().filter(|variable| gradients.get(variable).is_none());
        let mut shapes: Vec<_> = unused.map(|variable| variable.dims()).collect();
        if !shapes.is_empty() && !self.allow_unused {
            let count = shapes.len();
            shapes.sort_unstable();
            shapes.dedup();
            bail!(
                "{count} of {} trained variables got no gradient; their shapes are {shapes:?}. candle_nn's \
                 LayerNorm, RmsNorm, softmax_last_dim and rope have no backward pass: use layer_norm_slow, \
                 rms_norm_slow, softmax and rope_slow. Otherwise see `buffers` and `allow_unused` in TrainerOptions",
                self.trained.len()
            );
        }
        lock(&self.update).clear();
        let update = self.account.hold(Purpose::Optimizer, self.update_bytes)?;
        *lock(&self.update) = vec![held, update];
        Ok(gradients)
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut trainer = f.debug_struct("Trainer");
        trainer.field("budget", &self.account.budget).field("stats", &self.stats()).finish_non_exhaustive()
    }
}
