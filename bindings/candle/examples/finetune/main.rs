//! Fine-tunes a pretrained GPT-2 on a text file within a memory budget, and saves it for transformers.
//!
//! ```sh
//! hf download distilbert/distilgpt2 config.json tokenizer.json model.safetensors --local-dir distilgpt2
//! cargo run --release --example finetune -- distilgpt2 my-text.txt --budget 1.25GiB --output tuned
//! ```

mod checkpoint;
mod gpt2;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use candle_core::{D, Device, Tensor};
use candle_nn::{AdamW, Optimizer};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use tensorheap_candle::{Budget, Tape, TrainerOptions};
use tokenizers::Tokenizer;

use checkpoint::Checkpoint;
use gpt2::Gpt2;

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

const DROPOUT: f32 = 0.1;
/// How many tokens of the vocabulary one block scores. Scores for all of them would outweigh any layer.
const VOCABULARY_SLICE: usize = 3072;

/// Fine-tunes a pretrained GPT-2, all but its token embeddings, on a text file
#[derive(Parser)]
struct Arguments {
    /// A folder with the model's config.json, tokenizer.json and model.safetensors
    model: PathBuf,
    /// The text to learn, in UTF-8
    text: PathBuf,
    /// The most memory to use, such as 1.25GiB [default: no limit]
    #[arg(long)]
    budget: Option<ByteSize>,
    /// A new or empty folder for the tuned model
    #[arg(long, default_value = "finetuned")]
    output: PathBuf,
    /// Updates of the weights
    #[arg(long, default_value = "20")]
    steps: NonZeroUsize,
    /// Micro-batches in each step
    #[arg(long, default_value = "1")]
    micro_batches: NonZeroUsize,
    /// Passages in each micro-batch
    #[arg(long, default_value = "4")]
    batch_size: NonZeroUsize,
    /// Tokens in each passage
    #[arg(long, default_value = "128")]
    context: NonZeroUsize,
    /// AdamW's
    #[arg(long, default_value_t = 5e-5)]
    learning_rate: f64,
    /// For dropout and the order of passages
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// The mean loss of predicting each token of the passages from those before it.
fn loss<'a>(model: &'a Gpt2, tape: &mut Tape<'a>, passages: &Tensor, dropping: f32) -> Result<Tensor> {
    let len = passages.dim(1)? - 1;
    let (ids, next) = (passages.narrow(1, 0, len)?, passages.narrow(1, 1, len)?.flatten_all()?);
    let mut x = tape.block(&ids, move |ids| model.embed(ids, dropping))?;
    for layer in &model.layers {
        x = tape.block(&x, move |x| layer.forward(x, dropping))?;
    }
    let x = tape.block(&x, |x| model.norm.forward(x)?.flatten_to(1))?;

    let (vocabulary, mut totals) = (model.tokens.dim(0)?, Vec::new());
    for start in (0..vocabulary).step_by(VOCABULARY_SLICE) {
        let tokens = model.tokens.narrow(0, start, VOCABULARY_SLICE.min(vocabulary - start))?;
        totals.push(tape.block(&x, move |x| x.matmul(&tokens.t()?)?.log_sum_exp(1))?);
    }
    let right = (x * model.tokens.embedding(&next)?)?.sum(D::Minus1)?;
    Ok((Tensor::stack(&totals, 1)?.log_sum_exp(1)? - right)?.mean_all()?)
}

fn read_tokens(text: &Path, tokenizer: &Path) -> Result<Vec<u32>> {
    let text = std::fs::read_to_string(text).with_context(|| format!("cannot read {}", text.display()))?;
    let tokenizer = Tokenizer::from_file(tokenizer)
        .map_err(|error| anyhow!("cannot read {}: {error}", tokenizer.display()))?;
    let mut tokens = Vec::new();
    for line in text.trim_start_matches('\u{feff}').trim_end().lines() {
        tokens.extend(
            tokenizer.encode_fast(format!("{line}\n"), false).map_err(|error| anyhow!(error))?.get_ids(),
        );
    }
    Ok(tokens)
}

fn train(arguments: &Arguments) -> Result<()> {
    let (context, batch_size) = (arguments.context.get(), arguments.batch_size.get());
    let tokens = read_tokens(&arguments.text, &arguments.model.join("tokenizer.json"))?;
    let passages = tokens.len().saturating_sub(1) / context;
    ensure!(passages > 0, "the text has only {} tokens: give more, or a smaller --context", tokens.len());
    checkpoint::prepare_folder(&arguments.output)?;
    let (checkpoint, model) = Checkpoint::load(&arguments.model)?;
    let positions = checkpoint.config.n_positions;
    ensure!(context <= positions, "this model takes a --context of at most {positions}");

    let limit = arguments.budget.map(|size| usize::try_from(size.as_u64())).transpose()?;
    let budget = limit.map_or_else(Budget::unlimited, Budget::new);
    let trainer =
        TrainerOptions::new().frozen([model.tokens.clone()]).build(&budget, checkpoint.trained())?;
    let mut optimizer = AdamW::new_lr(checkpoint.trained(), arguments.learning_rate)?;
    let _text = budget.charge(tokens.capacity() * size_of::<u32>())?;
    let dataset = trainer.dataset(0..passages, move |&index| {
        Tensor::new(&tokens[index * context..][..=context], &Device::Cpu)
    });
    let batch = |indices: &mut dyn Iterator<Item = usize>| -> Result<Tensor> {
        let passages = indices.take(batch_size).map(|index| Ok(Tensor::clone(&*dataset.get(&index)?)));
        Ok(Tensor::stack(&passages.collect::<Result<Vec<_>>>()?, 0)?)
    };
    let opening_loss = || -> Result<f32> {
        Ok(loss(&model, &mut trainer.tape()?, &batch(&mut (0..passages))?, 0.0)?.to_scalar()?)
    };

    tensorheap_candle::set_seed(arguments.seed);
    let mut random = fastrand::Rng::with_seed(tensorheap_candle::next_seed());
    let mut order = std::iter::repeat_with(|| {
        let mut epoch: Vec<_> = (0..passages).collect();
        random.shuffle(&mut epoch);
        epoch
    })
    .flatten();

    println!("loss on the text's opening, before: {:.6}", opening_loss()?);
    let style = ProgressStyle::with_template("{bar:40} step {pos} of {len}, {eta} left")?;
    let progress = ProgressBar::new(arguments.steps.get() as u64).with_style(style);
    progress.tick();
    for step in 1..=arguments.steps.get() {
        let (mut mean, mut total) = (trainer.mean()?, 0.0);
        for _ in 0..arguments.micro_batches.get() {
            let mut tape = trainer.tape()?;
            let loss = loss(&model, &mut tape, &batch(&mut order)?, DROPOUT)?;
            mean.add(tape, &loss, 1.0)?;
            total += loss.to_scalar::<f32>()?;
        }
        ensure!(total.is_finite(), "the loss is {total} at step {step}: try a lower --learning-rate");
        optimizer.step(&mean.finish()?)?;
        progress
            .suspend(|| println!("loss at step {step}: {:.6}", total / arguments.micro_batches.get() as f32));
        progress.inc(1);
    }
    progress.finish_and_clear();
    println!("loss on the text's opening, after: {:.6}", opening_loss()?);

    drop(optimizer);
    checkpoint.save(&arguments.output)?;
    let stats = trainer.stats();
    println!("recomputed {} of {} blocks", stats.recomputations, stats.blocks);
    let (peak, least) =
        (tensorheap::stats().peak_bytes.div_ceil(1 << 20), stats.needed_bytes.div_ceil(1 << 20));
    println!("the heap's peak was {peak} MiB; the smallest budget would be {least} MiB");
    println!("saved in {}", arguments.output.display());
    Ok(())
}

fn main() -> std::process::ExitCode {
    let Err(error) = train(&Arguments::parse()) else { return std::process::ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    std::process::ExitCode::FAILURE
}
