//! A model's folder, as transformers reads and writes it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, Var, safetensors};
use candle_nn::VarBuilder;

use crate::gpt2::{Config, Gpt2};

pub struct Checkpoint {
    pub config: Config,
    folder: PathBuf,
    weights: HashMap<String, Tensor>,
}

impl Checkpoint {
    pub fn load(folder: &Path) -> Result<(Self, Gpt2)> {
        let (config, file) = (folder.join("config.json"), folder.join("model.safetensors"));
        let config: Config = read_config(&config)
            .with_context(|| format!("cannot read a GPT-2's configuration from {}", config.display()))?;
        let stored = safetensors::load(&file, &Device::Cpu);
        let mut weights = HashMap::new();
        for (name, tensor) in stored.with_context(|| format!("cannot read {}", file.display()))? {
            let (name, tensor) = (name.trim_start_matches("transformer."), tensor.to_dtype(DType::F32)?);
            // Older files hold each layer's causal mask, and the token embeddings twice.
            if [".attn.bias", ".attn.masked_bias", "lm_head.weight"].iter().any(|end| name.ends_with(end)) {
                continue;
            }
            // AdamW's update of the token embeddings would take more memory than all the rest together.
            let tensor = if name == "wte.weight" { tensor } else { Var::from_tensor(&tensor)?.into_inner() };
            weights.insert(format!("transformer.{name}"), tensor);
        }
        let builder = VarBuilder::from_tensors(weights.clone(), DType::F32, &Device::Cpu);
        let model = Gpt2::new(&config, &builder.pp("transformer"))?;
        Ok((Self { config, folder: folder.to_owned(), weights }, model))
    }

    pub fn trained(&self) -> Vec<Var> {
        self.weights.values().filter(|tensor| tensor.is_variable()).flat_map(Var::from_tensor).collect()
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        for name in ["config.json", "tokenizer.json"] {
            fs::copy(self.folder.join(name), folder.join(name))?;
        }
        Ok(safetensors::save(&self.weights, folder.join("model.safetensors"))?)
    }
}

fn read_config(path: &Path) -> Result<Config> {
    Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?)
}

/// Fails now, and not after training, if the model could not be saved there without loss.
pub fn prepare_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    ensure!(
        fs::read_dir(folder)?.next().is_none(),
        "{} is not empty: name another --output",
        folder.display()
    );
    Ok(())
}
