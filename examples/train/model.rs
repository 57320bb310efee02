//! A residual network that predicts the next byte. Each block is `x + dropout(relu(x · up)) · down`.

use fastrand::Rng;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};
use tensorheap::Result;
use tensorheap::allocator_api2::alloc::Global;
use tensorheap::policy::{Aggregator, Manager, Pool, Pooled};
use tensorheap::tensor::Tensor;

pub const BLOCKS: usize = 48;
/// How many bytes a prediction looks at.
pub const CONTEXT: usize = 4;
const WIDTH: usize = 64;
const SYMBOLS: usize = 256;
const DROPOUT: f32 = 0.1;

type Matrix = Tensor<f32, Global>;
/// Each row is a context and the byte that follows it.
type Batch = Tensor<u8, Global>;

/// A weight, and its gradient summed over micro-batches.
struct Parameter {
    weight: Matrix,
    gradient: Aggregator<f32, Global>,
    /// How far an update moves its typical element.
    step: f32,
}

pub struct Model {
    manager: Manager<Global>,
    embedding: Parameter,
    blocks: Vec<[Parameter; 2]>,
    head: Parameter,
}

impl Model {
    pub fn new(manager: &Manager<Global>, rng: &mut Rng) -> Result<Self> {
        let mut parameter = |rows, columns, spread: f32, step| -> Result<Parameter> {
            let mut weight = manager.pool().get(&[rows, columns])?.keep();
            weight.as_mut_slice()?.fill_with(|| spread * (2.0 * rng.f32() - 1.0));
            Ok(Parameter { weight, gradient: manager.aggregator(), step })
        };
        let mut block = || Ok([parameter(WIDTH, WIDTH, 0.2, 0.002)?, parameter(WIDTH, WIDTH, 0.02, 0.0005)?]);
        let blocks = (0..BLOCKS).map(|_| block()).collect::<Result<_>>()?;
        let embedding = parameter(CONTEXT * SYMBOLS, WIDTH, 0.5, 0.02)?;
        Ok(Self { manager: manager.clone(), embedding, blocks, head: parameter(WIDTH, SYMBOLS, 0.02, 0.01)? })
    }

    /// Stores each activation with its cost and its recipe, so that the manager may evict it.
    pub fn forward(&self, batch: &Batch) -> Result<()> {
        let (checkpoints, rows) = (self.manager.checkpoints(), batch.shape()[0]);
        let (pool, batch, table) =
            (self.manager.pool().clone(), batch.clone(), self.embedding.weight.clone());
        checkpoints.compute("x0", &[], (rows * WIDTH * CONTEXT) as f64, move |_| {
            let mut x = pool.zeros(&[rows, WIDTH])?;
            let (mut sums, table) = (view_mut(&mut x), view(&table));
            for (row, entry) in lookups(&batch) {
                sums.row_mut(row).scaled_add(1.0, &table.row(entry));
            }
            Ok(x.keep())
        })?;

        let cost = (rows * WIDTH * WIDTH) as f64;
        for (index, [up, down]) in self.blocks.iter().enumerate() {
            let (x, hidden) = (format!("x{index}"), format!("hidden{index}"));
            let (pool, up) = (self.manager.pool().clone(), up.weight.clone());
            checkpoints.compute(&hidden, &[&x], cost, move |run| {
                let mut hidden = product(&pool, view(run.input(0)?), view(&up))?;
                // The seed is the same when this is recomputed, and so is the mask.
                let mut rng = Rng::with_seed(run.seed());
                for unit in hidden.as_mut_slice()? {
                    *unit = unit.max(0.0) * f32::from(rng.f32() >= DROPOUT) / (1.0 - DROPOUT);
                }
                Ok(hidden.keep())
            })?;
            let (pool, down) = (self.manager.pool().clone(), down.weight.clone());
            checkpoints.compute(&format!("x{}", index + 1), &[&x, &hidden], cost, move |run| {
                let mut output = product(&pool, view(run.input(1)?), view(&down))?;
                output.add(run.input::<f32>(0)?)?;
                Ok(output.keep())
            })?;
        }
        Ok(())
    }

    /// Adds the micro-batch's gradients to those before, and returns its loss.
    pub fn backward(&mut self, batch: &Batch) -> Result<f32> {
        let (pool, checkpoints) = (self.manager.pool(), self.manager.checkpoints());
        // The last use of an activation, which is recomputed if it was evicted.
        let take = |name: String| checkpoints.get::<f32>(&name).inspect(|_| _ = checkpoints.remove(&name));

        let x = take(format!("x{BLOCKS}"))?;
        let mut d_logits = product(pool, view(&x), view(&self.head.weight))?;
        let loss = cross_entropy(&mut d_logits, batch)?;
        let mut d_x = self.head.backward(pool, x, &d_logits)?;
        drop(d_logits);

        for (index, [up, down]) in self.blocks.iter_mut().enumerate().rev() {
            let hidden = take(format!("hidden{index}"))?;
            let mut d_hidden = down.backward(pool, hidden.clone(), &d_x)?;
            view_mut(&mut d_hidden)
                .zip_mut_with(&view(&hidden), |d, &unit| *d *= f32::from(unit > 0.0) / (1.0 - DROPOUT));
            pool.put(hidden);
            d_x.add(&*up.backward(pool, take(format!("x{index}"))?, &d_hidden)?)?;
        }

        let mut d_table = pool.zeros(self.embedding.weight.shape())?;
        let (mut sums, d_x) = (view_mut(&mut d_table), view(&d_x));
        for (row, entry) in lookups(batch) {
            sums.row_mut(entry).scaled_add(1.0, &d_x.row(row));
        }
        self.embedding.gradient.add(&d_table)?;
        Ok(loss)
    }

    /// One step of normalised gradient descent, scaled by `rate`.
    pub fn update(&mut self, rate: f32) -> Result<()> {
        for Parameter { weight, gradient, step } in self.parameters() {
            if let Some(sum) = gradient.sum() {
                let mean_square = sum.as_slice()?.iter().map(|d| d * d).sum::<f32>() / sum.len() as f32;
                weight.add_scaled(-rate * *step / (mean_square.sqrt() + 1e-12), sum)?;
            }
            gradient.reset();
        }
        Ok(())
    }

    pub fn weight_bits(&mut self) -> Vec<u32> {
        self.parameters().flat_map(|parameter| parameter.weight.iter().map(f32::to_bits)).collect()
    }

    fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        self.blocks.iter_mut().flatten().chain([&mut self.embedding, &mut self.head])
    }
}

impl Parameter {
    /// For `y = x · weight`: adds the weight's gradient, recycles `x`, and returns the gradient of `x`.
    fn backward(&mut self, pool: &Pool<Global>, x: Matrix, d_y: &Matrix) -> Result<Pooled<f32, Global>> {
        self.gradient.add(&*product(pool, view(&x).t(), view(d_y))?)?;
        pool.put(x);
        product(pool, view(d_y), view(&self.weight).t())
    }
}

/// Returns the mean loss, and replaces the logits with their gradient.
fn cross_entropy(logits: &mut Matrix, batch: &Batch) -> Result<f32> {
    let (rows, mut loss) = (batch.shape()[0] as f32, 0.0);
    for (mut row, sample) in view_mut(logits).outer_iter_mut().zip(batch.as_slice()?.chunks(CONTEXT + 1)) {
        let (largest, next) = (row.fold(f32::MIN, |a, &b| a.max(b)), usize::from(sample[CONTEXT]));
        loss += largest - row[next];
        // The floor keeps clear of subnormal numbers, which are slow.
        row.mapv_inplace(|logit| (logit - largest).max(-30.0).exp());
        let total = row.sum();
        loss += total.ln();
        row /= total * rows;
        row[next] -= 1.0 / rows;
    }
    Ok(loss / rows)
}

/// Each row of a batch, with the embedding's entry for each byte of its context.
fn lookups(batch: &Batch) -> impl Iterator<Item = (usize, usize)> {
    let places =
        batch.iter().enumerate().map(|(index, byte)| (index / (CONTEXT + 1), index % (CONTEXT + 1), byte));
    places
        .filter(|&(_, place, _)| place < CONTEXT)
        .map(|(row, place, byte)| (row, place * SYMBOLS + usize::from(byte)))
}

fn product(pool: &Pool<Global>, a: ArrayView2<f32>, b: ArrayView2<f32>) -> Result<Pooled<f32, Global>> {
    let mut output = pool.get(&[a.nrows(), b.ncols()])?;
    general_mat_mul(1.0, &a, &b, 0.0, &mut view_mut(&mut output));
    Ok(output)
}

// With the feature `ndarray`, tensors have these conversions themselves.
fn view(matrix: &Matrix) -> ArrayView2<'_, f32> {
    let shape = (matrix.shape()[0], matrix.shape()[1]);
    ArrayView2::from_shape(shape, matrix.as_slice().expect("it is contiguous")).expect("it is a matrix")
}

fn view_mut(matrix: &mut Matrix) -> ArrayViewMut2<'_, f32> {
    let shape = (matrix.shape()[0], matrix.shape()[1]);
    ArrayViewMut2::from_shape(shape, matrix.as_mut_slice().expect("it is ours alone"))
        .expect("it is a matrix")
}
