//! The budget is true: a counting allocator sees no more than it allows, for many kinds of model.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_nn::{AdamW, Linear, Module, Optimizer, SGD, loss::cross_entropy};
use tensorheap_candle::{OptimizerMemory, dropout};

use super::*;
use transformer::Transformer;

/// For tensors' headers and the matrix product's buffers, which no budget counts.
const ALLOWANCE: usize = MIB / 4;

thread_local! {
    /// Live bytes and their peak. candle allocates its results on the calling thread.
    static COUNT: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (live, peak) = COUNT.get();
    COUNT.set((live + bytes, peak.max(live + bytes)));
}

// SAFETY: every call is passed on to `System` unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the block came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

pub struct Usage {
    pub peak: usize,
    pub kept: usize,
}

pub fn measure(work: impl FnOnce()) -> Usage {
    // The first product on a thread makes a buffer that stays.
    random(&[32, 32]).matmul(&random(&[32, 32])).unwrap();
    COUNT.set((0, 0));
    work();
    let (live, peak) = COUNT.get();
    Usage { peak: peak as usize, kept: live.max(0) as usize }
}

/// Trains for three steps at the smallest budget and at larger ones. `most_waste` bounds the smallest budget
/// over what was really used under it.
#[track_caller]
fn assert_within_budget<'a>(
    variables: &[Var],
    frozen: &[Tensor],
    most_waste: f64,
    loss: impl Fn(&mut Pass<'a>, usize) -> Result<Tensor>,
) {
    let all = variables.iter().map(Var::as_tensor).chain(frozen);
    let weight_bytes: usize = all.map(|weight| weight.elem_count() * weight.dtype().size_in_bytes()).sum();
    let train = |limit: usize| {
        let options = TrainerOptions::new().frozen(frozen.to_vec());
        // A tape's closures borrow for as long as its trainer lives.
        let trainer = Box::leak(Box::new(options.build(&Budget::new(limit), variables.to_vec()).unwrap()));
        let usage = measure(|| {
            let mut optimizer = AdamW::new_lr(variables.to_vec(), 1e-5).unwrap();
            for step in 0..3 {
                let mut pass = Pass(Some(trainer.tape().unwrap()));
                let loss = loss(&mut pass, step).unwrap();
                optimizer.step(&pass.0.unwrap().backward(&loss).unwrap()).unwrap();
            }
        });
        let peak = weight_bytes + usage.peak;
        println!("limit {limit}, peak {peak}, {:?}", trainer.stats());
        assert!(peak <= limit.saturating_add(ALLOWANCE), "{peak} bytes under a limit of {limit}");
        (peak, trainer.stats().needed_bytes)
    };
    let (most, least) = train(usize::MAX);
    let waste = least as f64 / train(least).0 as f64;
    assert!(waste <= most_waste, "the smallest budget is {waste} times what was used");
    train(least + least / 2);
    train(least.max(most * 3 / 4));
}

#[test]
fn a_transformer() {
    for (dtype, width, dropout) in [(DType::F32, 64, 0.0), (DType::F32, 64, 0.1), (DType::F16, 16, 0.1)] {
        let mut model = Transformer::new(8, width, dtype).unwrap();
        model.dropout = dropout;
        assert_within_budget(&model.variables, &[], 1.75, |pass, _| {
            model.loss(pass, &transformer::ids(4, 64)?)
        });
    }
}

#[test]
fn batches_that_grow_and_shrink() {
    let model = Transformer::new(8, 32, DType::F32).unwrap();
    assert_within_budget(&model.variables, &[], 2.0, |pass, step| {
        let (batch, len) = [(16, 16), (1, 256), (4, 96)][step];
        model.loss(pass, &transformer::ids(batch, len)?)
    });
}

#[test]
fn small_adapters_on_large_frozen_weights() {
    let frozen: Vec<_> = (0..12).map(|_| random(&[512, 512])).collect();
    let adapters: Vec<_> = (0..12).flat_map(|_| [variable(&[512, 4]), variable(&[4, 512])]).collect();
    assert_within_budget(&adapters, &frozen, 1.5, |pass, _| {
        let mut x = random(&[64, 512]);
        for (bases, pairs) in frozen.chunks(3).zip(adapters.chunks(6)) {
            x = pass.block(&x, |x| {
                bases.iter().zip(pairs.chunks(2)).try_fold(x.clone(), |x, (base, pair)| {
                    let branch = dropout(&x, 0.1)?.matmul(&pair[0])?.matmul(&pair[1])?;
                    (Linear::new(base.clone(), None).forward(&x)? + branch)?.tanh()
                })
            })?;
        }
        x.mean_all()
    });
}

#[test]
fn each_of_candles_activations() {
    let activations: [fn(&Tensor) -> Result<Tensor>; 7] = [
        Tensor::gelu,
        Tensor::gelu_erf,
        Tensor::silu,
        Tensor::abs,
        |x| x.elu(1.0),
        |x| x.maximum(0.0),
        |x| candle_nn::ops::softmax(x, 1),
    ];
    let weights = matrices(6, 32);
    for activation in activations {
        assert_within_budget(&weights, &[], 2.5, |pass, _| {
            let mut x = random(&[2048, 32]);
            for weight in &weights {
                x = pass.block(&x, move |x| activation(&x.matmul(weight)?)? * x)?;
            }
            x.mean_all()
        });
    }
}

#[test]
fn convolutions() {
    let kernels: Vec<_> = (0..8).map(|_| variable(&[8, 8, 3, 3])).collect();
    assert_within_budget(&kernels, &[], 2.0, |pass, _| {
        let mut x = random(&[4, 8, 32, 32]);
        for pair in kernels.chunks(2) {
            x = pass
                .block(&x, |x| x + x.conv2d(&pair[0], 1, 1, 1, 1)?.relu()?.conv2d(&pair[1], 1, 1, 1, 1)?)?;
        }
        x.mean_all()
    });
}

#[test]
fn a_recurrence_unrolled_in_each_block() {
    let weights = matrices(1, 128);
    assert_within_budget(&weights, &[], 2.0, |pass, _| {
        let unroll = |x: &Tensor| (0..30).try_fold(x.clone(), |x, _| x.matmul(&weights[0])?.tanh());
        (0..6).try_fold(random(&[64, 128]), |x, _| pass.block(&x, unroll))?.mean_all()
    });
}

#[test]
fn a_large_head_outside_any_block() {
    let mut weights = matrices(24, 32);
    weights.push(variable(&[32, 256]));
    assert_within_budget(&weights, &[], 2.0, |pass, _| {
        let mut x = random(&[1024, 32]);
        for weight in &weights[..24] {
            x = pass.block(&x, |x| (0..6).try_fold(x.matmul(weight)?, |x, _| x.tanh()))?;
        }
        cross_entropy(&x.matmul(&weights[24])?, &Tensor::zeros(1024, DType::U32, CPU)?)
    });
}

#[test]
fn an_optimizers_update_takes_what_is_set_aside_for_it() {
    fn assert_fits(memory: OptimizerMemory, update: impl FnOnce(Vec<Var>, &GradStore) -> Result<()>) {
        let weights = matrices(2, 512);
        let options = TrainerOptions::new().optimizer(memory);
        let set_aside =
            options.build(&Budget::unlimited(), weights.clone()).unwrap().stats().needed_bytes - 4 * MIB;
        let gradients = (&*weights[0] + &*weights[1]).unwrap().backward().unwrap();
        let peak = measure(|| update(weights, &gradients).unwrap()).peak;
        assert!(peak.abs_diff(set_aside) < ALLOWANCE, "{peak} bytes, and {set_aside} set aside");
    }
    assert_fits(OptimizerMemory::ADAMW, |weights, gradients| AdamW::new_lr(weights, 0.1)?.step(gradients));
    assert_fits(OptimizerMemory::SGD, |weights, gradients| SGD::new(weights, 0.1)?.step(gradients));
}

#[test]
fn neither_gradients_nor_losses_keep_graphs_alive() {
    let (model, ids) = (Transformer::new(4, 32, DType::F32).unwrap(), transformer::ids(4, 64).unwrap());
    let gradient_bytes: usize = model.variables.iter().map(|variable| 4 * variable.elem_count()).sum();
    let rig = Rig::new(&model.variables);
    let (mut losses, mut gradients) = (Vec::new(), None);
    let usage = measure(|| {
        let mut mean = rig.trainer.mean().unwrap();
        for _ in 0..4 {
            let mut pass = Pass(Some(rig.trainer.tape().unwrap()));
            losses.push(model.loss(&mut pass, &ids).unwrap());
            mean.add(pass.0.unwrap(), losses.last().unwrap(), 1.0).unwrap();
        }
        gradients = mean.finish().ok();
    });
    assert!((gradient_bytes..gradient_bytes + MIB / 16).contains(&usage.kept), "{}", usage.kept);
}
