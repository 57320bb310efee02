//! Lists a model's tensors from its headers alone. With `--sum`, also reads them, one at a time.
//!
//! ```text
//! hf download sentence-transformers/all-MiniLM-L6-v2 model.safetensors --local-dir minilm
//! cargo run --release --features files --example open_weights -- minilm
//! ```

use clap::Parser;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use tensorheap::Result;
use tensorheap::tensor::AnyTensor;
use tensorheap::tensor::files::Safetensors;

/// Lists a model's tensors.
#[derive(Parser)]
struct Arguments {
    /// A safetensors file, an index of shards, a model's folder, an .npz or a .npy
    model: PathBuf,
    /// Read each tensor, and show the sum of its elements
    #[arg(long)]
    sum: bool,
}

fn main() -> ExitCode {
    match list(&Arguments::parse()) {
        // The reader, such as `head`, has seen enough.
        Err(tensorheap::Error::Io { source, .. }) if source.kind() == std::io::ErrorKind::BrokenPipe => {}
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
        Ok(()) => {}
    }
    ExitCode::SUCCESS
}

fn list(arguments: &Arguments) -> Result<()> {
    let (model, mut out) = (Safetensors::open(&arguments.model)?, std::io::stdout().lock());
    let (mut elements, mut bytes) = (0, 0);
    writeln!(
        out,
        "{:<56} {:<11} {:<20} {}",
        "name",
        "dtype",
        "shape",
        if arguments.sum { "sum" } else { "" }
    )?;
    for name in model.names() {
        write!(out, "{:<56} ", name.escape_debug().to_string())?;
        let (dtype, shape) = match model.dtype(name) {
            Ok(dtype) => (dtype, model.shape(name)?),
            Err(error) => {
                writeln!(out, "{error}")?;
                continue;
            }
        };
        let total = match arguments.sum {
            true => {
                sum(&model.get(name)?).map_or_else(|error| error.to_string(), |total| format!("{total:?}"))
            }
            false => String::new(),
        };
        writeln!(out, "{dtype:<11} {:<20} {total}", format!("{shape:?}"))?;
        let len = shape.iter().product::<usize>() as u64;
        (elements, bytes) = (elements + len, bytes + len * dtype.size_bits() as u64 / 8);
    }
    Ok(writeln!(out, "{} tensors, {elements} elements, {bytes} bytes", model.names().len())?)
}

/// Widens a piece at a time: all at once would take up to eight times the tensor's memory.
fn sum(tensor: &AnyTensor) -> Result<f64> {
    tensor.reshape(&[tensor.len()])?.split(0, 1 << 16)?.map(|piece| Ok(piece.cast::<f64>()?.sum())).sum()
}
