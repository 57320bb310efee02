//! Predicts a pass's memory from the last one, since room has to be made before candle allocates.

use std::sync::Arc;

use candle_core::Shape;

use crate::survey::{COPIES_OF_A_RESULT, Hidden, Visible};

/// One block of a pass and what leads up to it, or what comes after the last block.
#[derive(Debug, Default)]
pub struct Stage {
    /// The type of the block's closure.
    pub kind: &'static str,
    pub inputs: Vec<Shape>,
    /// The bytes that it added outside blocks.
    pub outside: usize,
    pub visible: Visible,
    /// Known once this stage, or its like in the last pass, has been differentiated.
    pub hidden: Option<Hidden>,
}

impl Stage {
    /// The bytes of its graph and its backward pass, as far as they are known.
    pub fn needed(&self) -> usize {
        self.needed_with(self.hidden.unwrap_or_default())
    }

    pub fn needed_with(&self, hidden: Hidden) -> usize {
        let Visible { own, gradients, scratch, .. } = self.visible;
        [own, hidden.constants, gradients.max(hidden.retained), scratch]
            .into_iter()
            .fold(0, usize::saturating_add)
    }
}

pub struct Forecast {
    last: Arc<Vec<Stage>>,
    /// How many times larger this pass's inputs have been; infinite once it has taken another way.
    growth: f64,
    frozen_bytes: usize,
}

impl Forecast {
    pub fn new(last: Arc<Vec<Stage>>, frozen_bytes: usize) -> Self {
        Self { last, growth: 1.0, frozen_bytes }
    }

    /// Takes note of a block that is about to run, and tells whether the forecast has risen.
    pub fn meet(&mut self, index: usize, kind: &str, inputs: &[Shape]) -> bool {
        let last = self.like(index, kind).filter(|last| last.inputs.len() == inputs.len());
        let growth = last.map_or(f64::INFINITY, |last| {
            last.inputs.iter().zip(inputs).map(|(old, new)| growth(old, new)).fold(1.0, f64::max)
        });
        let risen = growth > self.growth;
        self.growth = self.growth.max(growth);
        risen
    }

    /// The room to make before a stage runs. That for its backward pass is included: it covers the forward
    /// pass's temporaries, and the graphs that make way now would have to by then.
    pub fn room(&self, index: usize) -> usize {
        let Some(last) = self.last.get(index) else { return usize::MAX };
        // A frozen block shows nothing but its outputs.
        let work = if last.visible.results == 0 { last.outside * COPIES_OF_A_RESULT } else { last.needed() };
        // Attention grows with the square of its input.
        (last.outside.saturating_add(work).max(1) as f64 * self.growth.powi(2)) as usize
    }

    /// What the same stage hid in the last pass, if its graph looks just the same.
    pub fn recall(&self, index: usize, stage: &Stage) -> Option<Hidden> {
        self.like(index, stage.kind).filter(|last| last.visible == stage.visible)?.hidden
    }

    /// What a stage hides, erring on the high side where that is not known.
    pub fn guess(&self, index: usize, stage: &Stage) -> Hidden {
        let results = stage.visible.results;
        let scaled = |last: &Stage| {
            let (hidden, ratio) = (last.hidden?, results as f64 / last.visible.results.max(1) as f64);
            // Frozen weights' gradients do not shrink with the batch.
            let retained = (hidden.retained as f64 * ratio.max(1.0)) as usize;
            Some(Hidden { constants: (hidden.constants as f64 * ratio) as usize, retained })
        };
        // A constant's gradient is a sum of zeros and a product: three copies.
        let unknown = Hidden {
            constants: results / 2,
            retained: 3 * (self.frozen_bytes + stage.visible.gradients) + 2 * results,
        };
        stage.hidden.or_else(|| scaled(self.like(index, stage.kind)?)).unwrap_or(unknown)
    }

    fn like(&self, index: usize, kind: &str) -> Option<&Stage> {
        self.last.get(index).filter(|last| last.kind == kind)
    }
}

/// Counts each dimension that grew, and none that shrank.
fn growth(old: &Shape, new: &Shape) -> f64 {
    if old.rank() != new.rank() {
        return f64::INFINITY;
    }
    old.dims().iter().zip(new.dims()).map(|(&old, &new)| (new as f64 / old as f64).max(1.0)).product()
}
