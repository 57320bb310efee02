//! Blocks' graphs, which are kept until the budget wants their room, and what is remembered of them then.

use std::mem;
use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Result, Tensor, TensorId};
use fastrand::Rng;
use tensorheap::arena::{Charge, Reclaim};

use crate::{lock, survey};

/// How many elements of each tensor in a graph a recomputation is checked against. More would notice a smaller
/// change inside a block, and add to the time of each recomputation.
const SAMPLED_ELEMENTS: usize = 1024;

#[derive(Debug)]
pub enum Graph {
    /// The block's outputs, as candle made them.
    Kept(Vec<Tensor>),
    Dropped(Result<Fingerprint>),
}

/// A place for one graph. Its lock is never held while charging, so any thread may reclaim it.
#[derive(Debug)]
pub struct Slot {
    content: Mutex<(Graph, Option<Charge>)>,
    cost_per_byte: f64,
}

impl Slot {
    /// Takes the graph out of the budget's reach, with its charge if it was kept.
    pub fn take(&self) -> (Graph, Option<Charge>) {
        mem::replace(&mut *lock(&self.content), (Graph::Kept(Vec::new()), None))
    }

    fn bytes(&self) -> usize {
        lock(&self.content).1.as_ref().map_or(0, Charge::bytes)
    }

    fn drop_graph(&self) -> usize {
        let mut content = lock(&self.content);
        let (Graph::Kept(outputs), Some(charge)) = &*content else { return 0 };
        let bytes = charge.bytes();
        *content = (Graph::Dropped(Fingerprint::of(outputs)), None);
        bytes
    }
}

/// The graphs of a trainer's tapes, oldest first.
#[derive(Debug, Default)]
pub struct Shelf(Mutex<Vec<Weak<Slot>>>);

impl Shelf {
    pub fn put(&self, outputs: Vec<Tensor>, charge: Charge, cost: f64) -> Arc<Slot> {
        let cost_per_byte = cost / charge.bytes().max(1) as f64;
        let slot =
            Arc::new(Slot { content: Mutex::new((Graph::Kept(outputs), Some(charge))), cost_per_byte });
        let mut slots = lock(&self.0);
        slots.retain(|slot| slot.strong_count() > 0);
        slots.push(Arc::downgrade(&slot));
        slot
    }

    fn kept(&self) -> impl Iterator<Item = Arc<Slot>> {
        let slots: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        slots.into_iter().filter(|slot| slot.bytes() > 0)
    }

    /// Of equals the oldest, which is needed last.
    fn cheapest(&self) -> Option<Arc<Slot>> {
        self.kept().min_by(|a, b| a.cost_per_byte.total_cmp(&b.cost_per_byte))
    }
}

impl Reclaim for Shelf {
    fn name(&self) -> &str {
        "the tape"
    }

    fn held_bytes(&self) -> usize {
        self.kept().map(|slot| slot.bytes()).sum()
    }

    fn restore_cost(&self) -> Option<f64> {
        self.cheapest().map(|slot| slot.cost_per_byte)
    }

    fn reclaim(&self, _: usize) -> usize {
        self.cheapest().map_or(0, |slot| slot.drop_graph())
    }
}

/// Enough of a graph to notice another. Outputs alone are not: a new LoRA adapter multiplies its branch by zero.
#[derive(Debug)]
pub struct Fingerprint {
    variables: Vec<TensorId>,
    /// For each result, the sum of a sample from all over it.
    sums: Option<Tensor>,
}

impl Fingerprint {
    pub fn of(outputs: &[Tensor]) -> Result<Self> {
        let (mut variables, mut sums, mut random) = (Vec::new(), Vec::<Tensor>::new(), Rng::with_seed(0));
        for node in survey::nodes(outputs) {
            if node.is_variable() {
                variables.push(node.id());
            } else if node.is_contiguous() && node.elem_count() > 0 {
                let sum =
                    sample(&node.detach().flatten_all()?, &mut random)?.to_dtype(DType::F32)?.sum_all()?;
                sums.push(sum.to_device(sums.first().unwrap_or(node).device())?);
            }
        }
        Ok(Self { variables, sums: (!sums.is_empty()).then(|| Tensor::stack(&sums, 0)).transpose()? })
    }

    pub fn matches(&self, other: &Self) -> Result<bool> {
        Ok(self.variables == other.variables && all_same(self.sums.as_slice(), other.sums.as_slice())?)
    }
}

fn sample(elements: &Tensor, random: &mut Rng) -> Result<Tensor> {
    if elements.elem_count() <= SAMPLED_ELEMENTS {
        return Ok(elements.clone());
    }
    let len = u32::try_from(elements.elem_count()).unwrap_or(u32::MAX);
    let places = (0..SAMPLED_ELEMENTS).map(|_| random.u32(..len));
    elements.index_select(&Tensor::from_iter(places, elements.device())?, 0)
}

/// Whether two lists of tensors are equal in every element, with NaN equal to NaN.
pub fn all_same(these: &[Tensor], those: &[Tensor]) -> Result<bool> {
    let any = |flags: Tensor| Ok::<_, candle_core::Error>(flags.max_all()?.to_scalar::<u8>()? != 0);
    for (a, b) in these.iter().zip(those) {
        if a.shape() != b.shape() || a.dtype() != b.dtype() {
            return Ok(false);
        }
        let (a, b) = (&a.detach(), &b.detach());
        if a.elem_count() > 0 && any(a.ne(b)?)? && any((a.ne(b)? * a.eq(a)?.maximum(&b.eq(b)?)?)?)? {
            return Ok(false);
        }
    }
    Ok(these.len() == those.len())
}
