//! GPT-2, with the names that transformers gives its weights. It knows nothing of budgets.

use candle_core::{D, Result, Tensor};
use candle_nn::{Init, VarBuilder, ops};
use tensorheap_candle::dropout;

const RANDOM: Init = Init::Randn { mean: 0.0, stdev: 0.02 };

#[derive(Clone, Copy, serde::Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_head: usize,
    pub n_layer: usize,
    pub layer_norm_epsilon: f32,
}

pub struct Gpt2 {
    /// The embedding of each token, which is also the matrix that predicts it.
    pub tokens: Tensor,
    positions: Tensor,
    pub layers: Vec<Layer>,
    pub norm: Norm,
}

impl Gpt2 {
    pub fn new(config: &Config, weights: &VarBuilder) -> Result<Self> {
        let layers = (0..config.n_layer).map(|index| Layer::new(config, &weights.pp("h").pp(index)));
        Ok(Self {
            tokens: weights.get_with_hints((config.vocab_size, config.n_embd), "wte.weight", RANDOM)?,
            positions: weights.get_with_hints((config.n_positions, config.n_embd), "wpe.weight", RANDOM)?,
            layers: layers.collect::<Result<_>>()?,
            norm: Norm::new(config, &weights.pp("ln_f"))?,
        })
    }

    pub fn embed(&self, ids: &Tensor, dropping: f32) -> Result<Tensor> {
        let (batch, len) = ids.dims2()?;
        let x = self.tokens.embedding(&ids.flatten_all()?)?.reshape((batch, len, ()))?;
        dropout(&x.broadcast_add(&self.positions.narrow(0, 0, len)?)?, dropping)
    }
}

pub struct Layer {
    heads: usize,
    attention_norm: Norm,
    query_key_value: Linear,
    attention_out: Linear,
    mlp_norm: Norm,
    mlp_in: Linear,
    mlp_out: Linear,
}

impl Layer {
    fn new(config: &Config, weights: &VarBuilder) -> Result<Self> {
        let width = config.n_embd;
        Ok(Self {
            heads: config.n_head,
            attention_norm: Norm::new(config, &weights.pp("ln_1"))?,
            query_key_value: Linear::new(width, 3 * width, &weights.pp("attn.c_attn"))?,
            attention_out: Linear::new(width, width, &weights.pp("attn.c_proj"))?,
            mlp_norm: Norm::new(config, &weights.pp("ln_2"))?,
            mlp_in: Linear::new(width, 4 * width, &weights.pp("mlp.c_fc"))?,
            mlp_out: Linear::new(4 * width, width, &weights.pp("mlp.c_proj"))?,
        })
    }

    pub fn forward(&self, x: &Tensor, dropping: f32) -> Result<Tensor> {
        let x = (x + dropout(&self.attend(&self.attention_norm.forward(x)?, dropping)?, dropping)?)?;
        let hidden = self.mlp_in.forward(&self.mlp_norm.forward(&x)?)?.gelu()?;
        x + dropout(&self.mlp_out.forward(&hidden)?, dropping)?
    }

    fn attend(&self, x: &Tensor, dropping: f32) -> Result<Tensor> {
        let (batch, len, width) = x.dims3()?;
        let all = self.query_key_value.forward(x)?;
        let part = |index: usize| {
            all.narrow(2, index * width, width)?
                .reshape((batch, len, self.heads, ()))?
                .transpose(1, 2)?
                .contiguous()
        };
        let scores = (part(0)? / ((width / self.heads) as f64).sqrt())?.matmul(&part(1)?.t()?)?;
        let causal = Tensor::tril2(len, x.dtype(), x.device())?.log()?;
        let weights = ops::softmax(&scores.broadcast_add(&causal)?, D::Minus1)?;
        let mixed = dropout(&weights, dropping)?.matmul(&part(2)?)?;
        self.attention_out.forward(&mixed.transpose(1, 2)?.reshape(x.shape())?)
    }
}

/// `candle_nn::LayerNorm` has no backward pass.
pub struct Norm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f32,
}

impl Norm {
    fn new(config: &Config, weights: &VarBuilder) -> Result<Self> {
        let weight = weights.get_with_hints(config.n_embd, "weight", Init::Const(1.0))?;
        Ok(Self { weight, bias: weights.get(config.n_embd, "bias")?, epsilon: config.layer_norm_epsilon })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::layer_norm_slow(x, &self.weight, &self.bias, self.epsilon)
    }
}

/// GPT-2 stores its matrices the other way round from `candle_nn::Linear`.
struct Linear {
    weight: Tensor,
    bias: Tensor,
}

impl Linear {
    fn new(inputs: usize, outputs: usize, weights: &VarBuilder) -> Result<Self> {
        let weight = weights.get_with_hints((inputs, outputs), "weight", RANDOM)?;
        Ok(Self { weight, bias: weights.get(outputs, "bias")? })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, len, _) = x.dims3()?;
        x.flatten_to(1)?.matmul(&self.weight)?.broadcast_add(&self.bias)?.reshape((batch, len, ()))
    }
}
