//! The example's GPT-2 with random weights, to run with blocks or without. The benchmark uses it too.

#[path = "../../examples/finetune/gpt2.rs"]
mod gpt2;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap, loss::cross_entropy};
use tensorheap_candle::{Tape, Tensors};

use gpt2::{Config, Gpt2};

const VOCABULARY: usize = 256;

/// A forward pass: on a tape, or plain candle.
pub struct Pass<'a>(pub Option<Tape<'a>>);

impl<'a> Pass<'a> {
    pub fn block<I: Tensors + 'a, O: Tensors>(
        &mut self,
        inputs: &I,
        f: impl Fn(&I) -> Result<O> + 'a,
    ) -> Result<O> {
        match &mut self.0 {
            Some(tape) => tape.block(inputs, f),
            None => f(inputs),
        }
    }
}

pub struct Transformer {
    model: Gpt2,
    pub variables: Vec<Var>,
    pub dropout: f32,
}

impl Transformer {
    pub fn new(n_layer: usize, n_embd: usize, dtype: DType) -> Result<Self> {
        let config = Config {
            vocab_size: VOCABULARY,
            n_positions: 256,
            n_embd,
            n_head: 4,
            n_layer,
            layer_norm_epsilon: 1e-5,
        };
        let map = VarMap::new();
        let model = Gpt2::new(&config, &VarBuilder::from_varmap(&map, dtype, &Device::Cpu))?;
        Ok(Self { model, variables: map.all_vars(), dropout: 0.0 })
    }

    pub fn loss<'a>(&'a self, pass: &mut Pass<'a>, ids: &Tensor) -> Result<Tensor> {
        let mut x = pass.block(ids, |ids| self.model.embed(ids, self.dropout))?;
        for layer in &self.model.layers {
            x = pass.block(&x, |x| layer.forward(x, self.dropout))?;
        }
        pass.block(&(x, ids.roll(-1, 1)?.flatten_all()?), |(x, next)| {
            let scores = self.model.norm.forward(x)?.flatten_to(1)?.matmul(&self.model.tokens.t()?)?;
            cross_entropy(&scores.to_dtype(DType::F32)?, next)
        })
    }
}

pub fn ids(batch: usize, len: usize) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(0);
    let ids = (0..batch * len).map(|_| random.u32(..VOCABULARY as u32)).collect();
    Tensor::from_vec(ids, (batch, len), &Device::Cpu)
}
