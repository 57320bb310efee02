//! Adds up variables' gradients, over blocks and over micro-batches.

use std::collections::hash_map::{Entry, HashMap};
use std::fmt;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, TensorId, bail};

use crate::account::{Held, Purpose};
use crate::snapshot::Snapshot;
use crate::storage::dense_bytes;
use crate::{Tape, Trainer};

pub struct Sums<'t> {
    trainer: &'t Trainer,
    /// Whether gradients of less than 32 bits are summed in `f32`.
    widen: bool,
    /// By variable: its dtype, and its sum once a gradient has come.
    sums: HashMap<TensorId, (DType, Option<Tensor>)>,
    /// For what the trainer has not set aside: wider sums, and variables that it was not told of.
    held: Held,
}

impl<'t> Sums<'t> {
    pub fn new(trainer: &'t Trainer, widen: bool) -> Self {
        Self { trainer, widen, sums: HashMap::new(), held: trainer.account.open(Purpose::Gradients) }
    }

    fn dtype_of_sum(&self, dtype: DType) -> DType {
        if self.widen && dtype.size_in_bytes() < 4 { DType::F32 } else { dtype }
    }

    /// Charges for the variables' gradients. Those of variables that were declared frozen are not kept.
    pub fn expect<'v>(&mut self, variables: impl IntoIterator<Item = &'v Tensor>) -> Result<()> {
        let mut bytes = 0;
        for variable in variables {
            let width = self.dtype_of_sum(variable.dtype()).size_in_bytes();
            let is_set_aside = self.trainer.trained.contains_key(&variable.id());
            let is_frozen = !is_set_aside && self.trainer.weights.contains(variable);
            if !is_frozen && let Entry::Vacant(entry) = self.sums.entry(variable.id()) {
                entry.insert((variable.dtype(), None));
                bytes += variable.elem_count() * width - if is_set_aside { dense_bytes(variable) } else { 0 };
            }
        }
        self.held.grow(bytes)
    }

    pub fn add(&mut self, variable: TensorId, gradient: &Tensor, share: f64) -> Result<()> {
        let dtype = self.dtype_of_sum(gradient.dtype());
        let Some((_, sum)) = self.sums.get_mut(&variable) else { return Ok(()) };
        let term = gradient.to_dtype(dtype)?;
        let term = if share == 1.0 { term } else { (term * share)? };
        *sum = Some(match sum.take() {
            Some(sum) => (sum + term)?,
            None => term,
        });
        Ok(())
    }

    fn scale(&mut self, factor: f64) -> Result<()> {
        for sum in self.sums.values_mut().filter_map(|(_, sum)| sum.as_mut()) {
            *sum = sum.affine(factor, 0.0)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<GradStore> {
        let mut gradients = GradStore::default();
        for (variable, (dtype, sum)) in self.sums {
            if let Some(sum) = sum {
                gradients.insert_id(variable, sum.to_dtype(dtype)?);
            }
        }
        self.trainer.hand_over(gradients, self.held)
    }
}

/// The weighted mean of micro-batches' gradients, from [`Trainer::mean`].
///
/// It keeps one running mean for each variable, in `f32` for narrower types, and no graph. Dropping it
/// abandons the step, and puts the model's [buffers](crate::TrainerOptions::buffers) back.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
/// use tensorheap_candle::{Budget, Trainer};
///
/// let weight = Var::new(&[1f32], &Device::Cpu)?;
/// let trainer = Trainer::new(&Budget::new(1 << 20), [weight.clone()])?;
/// let mut mean = trainer.mean()?;
/// for batch in [&[1f32][..], &[2.0, 3.0, 4.0]] {
///     let mut tape = trainer.tape()?;
///     let output = tape.block(&Tensor::new(batch, &Device::Cpu)?, |x| x.broadcast_mul(&weight))?;
///     mean.add(tape, &output.mean_all()?, batch.len() as f64)?;
/// }
/// assert_eq!(mean.finish()?.get(&weight).unwrap().to_vec1::<f32>()?, [2.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Mean<'t> {
    /// `None` once a micro-batch has failed, of which only a part may have been added.
    sums: Option<Sums<'t>>,
    total_weight: f64,
    before: Snapshot<'t>,
}

const SPOILED: &str = "a micro-batch of this mean failed: start the step again with a new one";

impl<'t> Mean<'t> {
    pub(crate) fn new(trainer: &'t Trainer) -> Result<Self> {
        let before = Snapshot::take(&trainer.buffers)?;
        Ok(Self { sums: Some(Sums::new(trainer, true)), total_weight: 0.0, before })
    }

    /// Differentiates one micro-batch's loss. `weight` is what the loss is a mean over, such as its number of
    /// samples or tokens; with a weight of zero the micro-batch is skipped.
    ///
    /// # Errors
    /// If the weight is negative or not finite, or the tape is another trainer's; the mean is then unchanged.
    /// Otherwise as [`Tape::backward`], after which the mean gives only errors.
    pub fn add(&mut self, tape: Tape<'_>, loss: &Tensor, weight: f64) -> Result<()> {
        let total_weight = self.total_weight + weight;
        if weight < 0.0 || !total_weight.is_finite() {
            bail!("the weight of a micro-batch must be finite and not negative, not {weight}");
        }
        if self.sums.as_ref().is_some_and(|sums| !std::ptr::eq(sums.trainer, tape.trainer)) {
            bail!("the tape and the mean are from different trainers");
        }
        if weight == 0.0 {
            return Ok(());
        }
        let Some(mut sums) = self.sums.take() else { bail!("{SPOILED}") };
        // A running mean cannot overflow as a weighted sum can, and that of one gradient is that gradient.
        sums.scale(self.total_weight / total_weight)?;
        tape.differentiate(loss, &mut sums, weight / total_weight)?.discard();
        (self.sums, self.total_weight) = (Some(sums), total_weight);
        Ok(())
    }

    /// The mean, for an optimizer's `step`.
    ///
    /// # Errors
    /// If no micro-batch was added or one failed, a trained variable got no gradient from any of them, or the
    /// optimizer's step does not fit the budget.
    pub fn finish(self) -> Result<GradStore> {
        let Some(sums) = self.sums else { bail!("{SPOILED}") };
        if self.total_weight == 0.0 {
            bail!("a mean needs a micro-batch whose weight is above zero");
        }
        let gradients = sums.finish()?;
        self.before.discard();
        Ok(gradients)
    }
}

impl fmt::Debug for Mean<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mean").field("total_weight", &self.total_weight).finish_non_exhaustive()
    }
}
