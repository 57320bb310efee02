//! One forward pass, block by block, and its backward pass.
//!
//! Each block's outputs are cut from its graph, so the graphs are independent of each other: any of them can be
//! dropped, and made again from the block's inputs. Backwards, a block's graph is differentiated by candle from
//! the gradients that have reached its outputs, which carries gradients on to variables and to earlier cuts.

use std::any::type_name;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem, slice};

use candle_core::backprop::GradStore;
use candle_core::{Error, Result, Tensor, bail};
use tensorheap::arena::Charge;

use crate::account::{Held, Purpose};
use crate::forecast::{Forecast, Stage};
use crate::gradients::Sums;
use crate::graph::{Fingerprint, Graph, Slot, all_same};
use crate::link::{self, Inbox};
use crate::replay::Bookmark;
use crate::snapshot::Snapshot;
use crate::storage::Storages;
use crate::survey::{self, Hidden, Moment, Visible};
use crate::tensors::{Tensors, list};
use crate::{Trainer, lock};

/// Records one forward pass, from [`Trainer::tape`]. The [crate's page](crate) has an example.
///
/// `'a` is how long the blocks' closures may borrow for. Dropping a tape abandons its pass, and puts the model's
/// [buffers](crate::TrainerOptions::buffers) back.
pub struct Tape<'a> {
    pub(crate) trainer: &'a Trainer,
    blocks: Vec<Block<'a>>,
    /// One for each block, and at last one for the loss.
    stages: Vec<Stage>,
    forecast: Forecast,
    /// Room for whatever runs next.
    ahead: Charge,
    /// What lives outside the blocks, and so cannot be dropped.
    outside: Storages,
    outside_held: Held,
    variables: Vec<Tensor>,
    inbox: Inbox,
    before: Snapshot<'a>,
}

struct Block<'a> {
    run: Box<dyn Fn() -> Result<Vec<Tensor>> + 'a>,
    random: Bookmark,
    /// As the caller got them.
    outputs: Vec<Tensor>,
    graph: Arc<Slot>,
}

/// Gives the tensor that a stage's backward pass starts from, recomputing its graph if need be.
type Root<'r> = Box<dyn FnOnce() -> Result<Option<Tensor>> + 'r>;

impl<'a> Tape<'a> {
    pub(crate) fn new(trainer: &'a Trainer) -> Result<Self> {
        let mut tape = Self {
            trainer,
            blocks: Vec::new(),
            stages: Vec::new(),
            forecast: Forecast::new(lock(&trainer.last_pass).clone(), trainer.frozen_bytes),
            ahead: trainer.account.nothing(),
            outside: Storages::default(),
            outside_held: trainer.account.open(Purpose::BetweenBlocks),
            variables: Vec::new(),
            inbox: Inbox::default(),
            before: Snapshot::take(&trainer.buffers)?,
        };
        tape.make_room()?;
        Ok(tape)
    }

    /// Gives `block(inputs)`, and keeps the graph behind it for as long as the budget has room. If it has to go,
    /// the backward pass calls `block` again, which must then compute the same.
    ///
    /// The closure may capture any tensor. Pass as `inputs` those whose size follows the batch, so that room is
    /// made in time when a batch is larger than the last.
    ///
    /// # Errors
    /// The block's own, or that it does not fit the budget.
    pub fn block<I, O, F>(&mut self, inputs: &I, block: F) -> Result<O>
    where
        I: Tensors + 'a,
        O: Tensors,
        F: Fn(&I) -> Result<O> + 'a,
    {
        let (index, kind, given) = (self.blocks.len(), type_name::<F>(), list(inputs)?);
        let shapes: Vec<_> = given.iter().map(|input| input.shape().clone()).collect();
        if self.forecast.meet(index, kind, &shapes) {
            self.make_room()?;
        }

        let (start, random) = (Moment::now()?, Bookmark::here());
        let attached = block(inputs)?;
        let cut = self.cut(&attached, start)?;
        let (attached, outputs) = (list(&{ attached })?, list(&cut)?);

        let nodes = survey::nodes(&attached);
        let stage = Stage { kind, inputs: shapes, ..Stage::default() };
        let stage = self.survey(stage, &nodes, start, given.iter().chain(&outputs))?;
        let (cost, own) = (survey::cost(&nodes, start), stage.visible.own);
        let (account, work) = (&self.trainer.account, work_of(index));
        // While graphs fit at all the pass goes on, so that an error can tell what the whole of it needs.
        if own > account.room() {
            account.check(&[(&work, stage.needed())])?;
        }
        account.fit(&mut self.ahead, &work, own, own + self.forecast.guess(index, &stage).constants)?;
        let graph = self.trainer.shelf.put(attached, mem::replace(&mut self.ahead, account.nothing()), cost);

        let inputs = inputs.clone();
        self.blocks.push(Block { run: Box::new(move || list(&block(&inputs)?)), random, outputs, graph });
        self.stages.push(stage);
        self.trainer.blocks.fetch_add(1, Relaxed);
        self.make_room()?;
        Ok(cut)
    }

    /// The gradients of `loss` for every variable that it depends on, as `loss.backward()` would give them
    /// without blocks, but detached.
    ///
    /// # Errors
    /// If the budget is too small, a recomputed block differs from its first run, or a trained variable gets
    /// no gradient. The model is then as it was before this tape.
    pub fn backward(self, loss: &Tensor) -> Result<GradStore> {
        let mut sums = Sums::new(self.trainer, false);
        let before = self.differentiate(loss, &mut sums, 1.0)?;
        let gradients = sums.finish()?;
        before.discard();
        Ok(gradients)
    }

    /// The next block's outputs, without the graph that it has made since `start`.
    fn cut<O: Tensors>(&self, outputs: &O, start: Moment) -> Result<O> {
        let mut count = 0;
        outputs.map_tensors(&mut |output| {
            count += 1;
            if output.is_variable() || !start.precedes(output) {
                Ok(output.clone())
            } else if output.track_op() && output.dtype().is_float() {
                self.inbox.cut(self.blocks.len(), count - 1, output)
            } else {
                Ok(output.detach())
            }
        })
    }

    /// No stage gets more than half of the room. That is enough for the forward pass of any that fits at all,
    /// since a backward pass is allowed as much again as its graph.
    fn make_room(&mut self) -> Result<()> {
        let (account, index) = (&self.trainer.account, self.blocks.len());
        // A budget that only counts has nothing to clear, and half of its room would swell its peak.
        let only_counts = account.budget.free_bytes() > usize::MAX / 2;
        let wanted = if only_counts { 0 } else { self.forecast.room(index).min(account.room() / 2) };
        account.fit(&mut self.ahead, "the next block", 0, wanted)
    }

    /// Measures a stage that has run, and charges for `ends` and for the nodes that its block did not make.
    fn survey<'t>(
        &mut self,
        mut stage: Stage,
        nodes: &[&'t Tensor],
        start: Moment,
        ends: impl Iterator<Item = &'t Tensor>,
    ) -> Result<Stage> {
        let weights = &self.trainer.weights;
        let older = nodes.iter().copied().filter(|node| node.is_variable() || !start.precedes(node));
        stage.outside = self.outside.add(older.chain(ends).filter(|tensor| !weights.contains(tensor)));
        stage.visible = Visible::of(nodes, |node| weights.contains(node) || self.outside.contains(node));
        stage.hidden = self.forecast.recall(self.blocks.len(), &stage);
        self.variables.extend(nodes.iter().copied().filter(|node| survey::is_trained(node)).cloned());
        self.ahead.resize(self.ahead.bytes().saturating_sub(stage.outside)).map_err(Error::wrap)?;
        self.outside_held.grow(stage.outside)?;
        Ok(stage)
    }

    /// Adds `share` times the gradients to `sums`, and gives the snapshot from before the pass.
    pub(crate) fn differentiate(
        mut self,
        loss: &Tensor,
        sums: &mut Sums,
        share: f64,
    ) -> Result<Snapshot<'a>> {
        let (trainer, last) = (self.trainer, self.blocks.len());
        let nodes = survey::nodes(slice::from_ref(loss));
        let stage = self.survey(Stage::default(), &nodes, Moment::now()?, std::iter::empty())?;
        self.stages.push(stage);
        sums.expect(&self.variables)?;
        let name = |index| if index == last { "the loss".to_owned() } else { work_of(index) };
        let needs = self.stages.iter().map(Stage::needed).enumerate();
        if let Some((index, most)) = needs.max_by_key(|&(_, bytes)| bytes) {
            trainer.account.check(&[(&name(index), most)])?;
        }

        // Recomputing must not update running statistics a second time.
        let _after_forward = Snapshot::take(&trainer.buffers)?;
        let inbox = self.inbox.open();
        // `work` covers the stage's graph, and grows to cover its backward pass.
        let mut run = |index: usize, mut work: Charge, root: Root| {
            let stage = &mut self.stages[index];
            let wanted = stage.needed_with(self.forecast.guess(index, stage));
            trainer.account.fit(&mut work, &name(index), stage.needed(), wanted)?;
            stage.hidden = root()?.map(|root| harvest(root, sums, share)).transpose()?;
            trainer.account.check(&[(&name(index), stage.needed())])
        };
        run(last, self.ahead, Box::new(|| Ok(Some(loss.clone()))))?;
        for (index, block) in self.blocks.into_iter().enumerate().rev() {
            let _waiting = trainer.account.hold(Purpose::BetweenBlocks, inbox.bytes())?;
            let (gradients, (graph, charge)) = (inbox.take(index), block.graph.take());
            if gradients.is_empty() {
                continue;
            }
            let root = move || {
                let outputs = match graph {
                    Graph::Kept(outputs) => outputs,
                    Graph::Dropped(first) => block.replay(index, &first?, trainer)?,
                };
                link::root(gradients.into_iter().map(|(place, gradient)| (&outputs[place], gradient)))
            };
            run(index, charge.unwrap_or_else(|| trainer.account.nothing()), Box::new(root))?;
        }
        *lock(&trainer.last_pass) = Arc::new(self.stages);
        Ok(self.before)
    }
}

impl Block<'_> {
    fn replay(&self, index: usize, first: &Fingerprint, trainer: &Trainer) -> Result<Vec<Tensor>> {
        trainer.recomputations.fetch_add(1, Relaxed);
        let outputs = self.random.replay(&self.run)?;
        if !all_same(&outputs, &self.outputs)? || !Fingerprint::of(&outputs)?.matches(first)? {
            bail!(
                "block {index} did not repeat itself when it was recomputed. Draw its random numbers with \
                 tensorheap_candle's `dropout` or `next_seed`, make its variables outside it, and change \
                 nothing that it reads until the backward pass is over"
            );
        }
        Ok(outputs)
    }
}

/// Differentiates one graph, and moves its variables' gradients to `sums`.
fn harvest(root: Tensor, sums: &mut Sums, share: f64) -> Result<Hidden> {
    let (store, nodes) = (root.backward()?, root.sorted_nodes());
    let hidden = Hidden::of(&nodes, &store);
    // candle's gradients point into the graph, and would keep all of it alive.
    let variables = nodes.into_iter().filter(|node| survey::is_trained(node));
    let gradients: Vec<_> =
        variables.filter_map(|node| Some((node.id(), store.get(node)?.detach()))).collect();
    drop((store, root));
    gradients.into_iter().try_for_each(|(variable, gradient)| sums.add(variable, &gradient, share))?;
    Ok(hidden)
}

fn work_of(index: usize) -> String {
    format!("differentiating block {index}")
}

impl fmt::Debug for Tape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tape").field("blocks", &self.blocks.len()).finish_non_exhaustive()
    }
}
