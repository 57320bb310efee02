//! `estimate --model`: has the wheel's Python record a step of the model.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use clap::{ArgGroup, Args, ValueEnum, value_parser};
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::files::Source;
use super::report;
use super::verdict::Gpu;
use crate::trace::{OpTrace, Plain};
use crate::{Error, Result};

/// The working folder may be the model's, whose code must not be imported.
const SCRIPT: &str =
    "import sys; sys.path[:] = filter(None, sys.path); from tensorheap._worker import main; main()";
const INSTALL: &str = "--model needs Python with the wheel: run pip install 'tensorheap[torch]'";

/// Its fields are the request that Python gets.
#[derive(Args, Serialize)]
#[command(next_help_heading = "For a model, with no weights and no GPU")]
#[command(group(ArgGroup::new("choices").multiple(true).requires("model").conflicts_with("trace").args([
    "batch", "seq", "image_size", "train", "inference", "dtype", "autocast", "optimizer", "checkpointing", "kernels",
])))]
pub struct Job {
    /// A text or image model on the Hugging Face hub, or a folder with its config.json
    #[arg(long, value_name = "NAME|FOLDER", conflicts_with_all = ["trace", "workspace", "device"])]
    pub model: Option<String>,
    /// Samples in a step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1 << 24))]
    batch: u32,
    /// Tokens in a sample [default: 512, or the model's length if less]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 24))]
    seq: Option<u32>,
    /// Pixels along each side of an image [default: the model's, or 224]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 16))]
    image_size: Option<u32>,
    /// A training step: forward, backward and the optimizer's update
    #[arg(long)]
    train: bool,
    /// One forward pass in inference mode, which is the default
    #[arg(long, conflicts_with_all = ["train", "optimizer", "checkpointing"])]
    #[serde(skip)]
    inference: bool,
    /// The weights' type; the last three are for inference [default: as the model was saved]
    #[arg(long, value_enum, ignore_case = true)]
    dtype: Option<Dtype>,
    /// Mixed precision in this type
    #[arg(long, value_enum, ignore_case = true)]
    autocast: Option<Autocast>,
    /// With --train
    #[arg(long, value_enum, ignore_case = true, default_value_t = Optimizer::Adamw, requires = "train")]
    optimizer: Optimizer,
    /// With --train: recompute each layer's activations in the backward pass
    #[arg(long, alias = "gradient-checkpointing", requires = "train")]
    checkpointing: bool,
    /// Whose kernels to predict
    #[arg(long, value_enum, ignore_case = true, default_value_t = Kernels::Cuda)]
    kernels: Kernels,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Dtype {
    #[value(aliases = ["fp32", "float32"])]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp16", "float16"])]
    F16,
    #[value(alias = "float8")]
    Fp8,
    Int8,
    #[value(aliases = ["nf4", "fp4"])]
    Int4,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Autocast {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp16", "float16"])]
    F16,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Optimizer {
    #[value(alias = "adam")]
    Adamw,
    AdamwFused,
    Adafactor,
    Momentum,
    Sgd,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Kernels {
    Cuda,
    Cpu,
}

/// What Python found out. Its fields are keys of `--json`.
#[derive(Deserialize, Serialize)]
pub struct Recorded {
    architecture: String,
    parameters: u64,
    dtype: String,
    seq: Option<u64>,
    image_size: Option<u64>,
    largest_batch: Option<u64>,
}

impl Job {
    pub fn record(&self, name: &str, Gpu { gpu, allowance }: Gpu) -> Result<(OpTrace, Recorded)> {
        let (command, folder) = (env::current_exe()?, tempfile::tempdir()?);
        let mut request = json!(self);
        report::extend(&mut request, json!({ "gpu": gpu.map(|gpu| gpu.0), "allowance": allowance.0 }));

        let _spinner = report::spinner(format!("recording {:.60}", Plain(name)));
        let mut python = Command::new(python().ok_or_else(|| Error::Unavailable(INSTALL.into()))?);
        python.args(["-c", SCRIPT]).args([folder.path(), &command]).arg(request.to_string());
        let ended = python.stdin(Stdio::null()).output()?;
        let Ok(answer) = fs::read(folder.path().join("answer.json")) else {
            let errors = String::from_utf8_lossy(&ended.stderr);
            return Err(Error::Unavailable(match errors.lines().last().unwrap_or_default() {
                line if line.contains("No module named 'tensorheap") => INSTALL.into(),
                line => format!("{name}: Python did not finish ({}) {line:.300}", ended.status),
            }));
        };
        let answer: Result<Recorded, String> = serde_json::from_slice(&answer).map_err(Error::other)?;
        let recorded = answer.map_err(|cause| Error::other(format!("{name}: {:.400}", Plain(&cause))))?;
        Ok((OpTrace::open(folder.path().join("step.jsonl"))?, recorded))
    }
}

/// The one of the environment that this command was installed into, or else the first on the `PATH`.
fn python() -> Option<PathBuf> {
    let beside = || which::which_in("python3", Some(env::current_exe().ok()?.parent()?), ".").ok();
    beside().or_else(|| ["python3", "python"].into_iter().find_map(|name| which::which(name).ok()))
}

fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

impl Recorded {
    pub fn introduce(&self, job: &Job, source: &Source, out: &mut dyn Write) -> io::Result<()> {
        let (architecture, parameters) = (Plain(&self.architecture), HumanCount(self.parameters));
        writeln!(out, "{source}: {architecture}, {parameters} parameters in {}", self.dtype)?;
        let mut choices = vec![if job.train {
            format!("training with {}", name(job.optimizer))
        } else {
            "inference".into()
        }];
        choices.extend(job.autocast.map(|dtype| format!("{} autocast", name(dtype))));
        choices.extend(job.checkpointing.then(|| "gradient checkpointing".into()));
        choices.extend(self.seq.map(|seq| format!("batch {} of {seq} tokens", job.batch)));
        choices.extend(self.image_size.map(|side| format!("batch {} of {side} x {side} pixels", job.batch)));
        writeln!(out, "{}", choices.join(", "))
    }

    pub fn conclude(&self, job: &Job, out: &mut dyn Write) -> io::Result<()> {
        match self.largest_batch {
            Some(0) => writeln!(out, "No batch fits.")?,
            Some(batch) => writeln!(out, "The largest batch that fits is {}.", HumanCount(batch))?,
            None => writeln!(out, "Give --gpu for the largest batch that fits.")?,
        }
        writeln!(
            out,
            "{}",
            match job.kernels {
                Kernels::Cuda =>
                    "These are predictions of CUDA's kernels and allocator, not checked on a GPU.",
                Kernels::Cpu =>
                    "The tensors are those of a run on the CPU. What a GPU would reserve is a prediction.",
            }
        )
    }

    pub fn json(&self, job: &Job) -> Value {
        let mut object = json!(job);
        report::extend(&mut object, json!(self));
        object
    }
}
