//! Sentence embeddings from all-MiniLM-L6-v2, on batches of varying size and length.

use crate::mix_tensor;
use candle_core::{Device, Error, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config, DTYPE};
use fastrand::Rng;
use harness::Meter;
use std::path::PathBuf;

/// Where the `peers` command puts the model: in the target folder, which holds this binary's folder.
fn model_folder() -> Result<PathBuf> {
    match std::env::var_os("MINILM_DIR") {
        Some(folder) => Ok(folder.into()),
        None => Ok(std::env::current_exe()?.with_file_name("../all-MiniLM-L6-v2")),
    }
}

fn load() -> Result<(BertModel, Config)> {
    let folder = model_folder()?;
    let config =
        std::fs::read(folder.join("config.json")).map_err(|error| Error::from(error).with_path(&folder))?;
    let config = serde_json::from_slice(&config).map_err(Error::wrap)?;
    // SAFETY: nothing writes to the file while it is mapped.
    let weights = unsafe {
        VarBuilder::from_mmaped_safetensors(&[folder.join("model.safetensors")], DTYPE, &Device::Cpu)?
    };
    Ok((BertModel::load(weights, &config)?, config))
}

pub fn run(meter: &mut Meter) -> Result<u64> {
    let (model, config) = load()?;
    let mut rng = Rng::with_seed(1);
    meter.time(|| {
        (0..5).try_fold(0, |checksum, _| {
            let (batch, len) = (rng.usize(1..=8), rng.usize(16..=256));
            let tokens = (0..batch * len).map(|_| rng.u32(..config.vocab_size as u32)).collect();
            let tokens = Tensor::from_vec(tokens, (batch, len), &Device::Cpu)?;
            let pooled = model.forward(&tokens, &tokens.zeros_like()?, None)?.mean(1)?;
            mix_tensor(checksum, &pooled.broadcast_div(&pooled.sqr()?.sum_keepdim(1)?.sqrt()?)?)
        })
    })
}
