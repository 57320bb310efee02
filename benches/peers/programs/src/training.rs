//! A small causal transformer that learns with AdamW to continue arithmetic sequences.

use crate::mix_tensor;
use candle_core::{D, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Embedding, Linear, Optimizer, loss, ops};
use fastrand::Rng;
use harness::Meter;

const VOCABULARY: usize = 1024;
const WIDTH: usize = 256;
const HEADS: usize = 4;
const LAYERS: usize = 2;
const BATCH: usize = 8;

/// Makes the trainable weights. candle's own initialisers cannot be seeded on the CPU.
struct Weights {
    rng: Rng,
    all: Vec<Var>,
}

impl Weights {
    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let scale = (columns as f32).sqrt().recip();
        let elements = (0..rows * columns).map(|_| (self.rng.f32() * 2.0 - 1.0) * scale).collect();
        let matrix = Var::from_vec(elements, (rows, columns), &Device::Cpu)?;
        self.all.push(matrix.clone());
        Ok(matrix.into_inner())
    }

    fn linear(&mut self, inputs: usize, outputs: usize) -> Result<Linear> {
        Ok(Linear::new(self.matrix(outputs, inputs)?, None))
    }
}

fn normalise(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn new(weights: &mut Weights) -> Result<Self> {
        Ok(Self {
            query: weights.linear(WIDTH, WIDTH)?,
            key: weights.linear(WIDTH, WIDTH)?,
            value: weights.linear(WIDTH, WIDTH)?,
            output: weights.linear(WIDTH, WIDTH)?,
            up: weights.linear(WIDTH, 4 * WIDTH)?,
            down: weights.linear(4 * WIDTH, WIDTH)?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, len, _) = x.dims3()?;
        let normal = normalise(x)?;
        let heads =
            |linear| normal.apply(linear)?.reshape((batch, len, HEADS, ()))?.transpose(1, 2)?.contiguous();
        let scores =
            (heads(&self.query)?.matmul(&heads(&self.key)?.t()?)? / ((WIDTH / HEADS) as f64).sqrt())?;
        let attended = ops::softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&heads(&self.value)?)?;
        let x = (x + attended.transpose(1, 2)?.reshape(x.shape())?.apply(&self.output)?)?;
        &x + normalise(&x)?.apply(&self.up)?.relu()?.apply(&self.down)?
    }
}

fn causal_mask(len: usize) -> Result<Tensor> {
    let elements = (0..len * len).map(|at| if at % len > at / len { -1e9f32 } else { 0.0 }).collect();
    Tensor::from_vec(elements, (len, len), &Device::Cpu)
}

fn sequences(rng: &mut Rng, len: usize) -> Result<Tensor> {
    let sequence = |_| {
        let (first, stride) = (rng.usize(..VOCABULARY), rng.usize(1..=2));
        (0..len).map(move |index| ((first + index * stride) % VOCABULARY) as u32)
    };
    Tensor::from_vec((0..BATCH).flat_map(sequence).collect(), (BATCH, len), &Device::Cpu)
}

pub fn run(meter: &mut Meter) -> Result<u64> {
    let mut weights = Weights { rng: Rng::with_seed(2), all: Vec::new() };
    let embedding = Embedding::new(weights.matrix(VOCABULARY, WIDTH)?, WIDTH);
    let layers = (0..LAYERS).map(|_| Layer::new(&mut weights)).collect::<Result<Vec<_>>>()?;
    let head = weights.linear(WIDTH, VOCABULARY)?;
    let mut optimiser = AdamW::new_lr(weights.all.clone(), 2e-3)?;

    let mut rng = Rng::with_seed(3);
    let mut step = || {
        let len = rng.usize(64..=192);
        let (tokens, mask) = (sequences(&mut rng, len + 1)?, causal_mask(len)?);
        let embedded = embedding.forward(&tokens.narrow(1, 0, len)?)?;
        let hidden = layers.iter().try_fold(embedded, |x, layer| layer.forward(&x, &mask))?;
        let logits = normalise(&hidden)?.apply(&head)?.flatten_to(1)?;
        let loss = loss::cross_entropy(&logits, &tokens.narrow(1, 1, len)?.flatten_all()?)?;
        optimiser.backward_step(&loss)?;
        loss.to_scalar::<f32>()
    };
    let losses = meter.time(|| (0..6).map(|_| step()).collect::<Result<Vec<_>>>())?;
    assert!(losses.last() < losses.first(), "the model learns nothing: {losses:?}");
    weights.all.iter().try_fold(0, |checksum, weight| mix_tensor(checksum, weight))
}
