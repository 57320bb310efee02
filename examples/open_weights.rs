//! Opens a model's weights without copying them, and shows what optimising them would change.
//!
//! ```text
//! hf download sentence-transformers/all-MiniLM-L6-v2 model.safetensors --local-dir minilm
//! cargo run --release --features files --example open_weights -- minilm/model.safetensors
//! ```

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;
use tensorheap::tensor::files::Safetensors;

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(1) else {
        eprintln!("usage: open_weights MODEL.safetensors");
        return ExitCode::from(2);
    };
    show(path.as_ref()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn show(path: &Path) -> tensorheap::Result<()> {
    let start = Instant::now();
    // SAFETY: nothing rewrites a downloaded model while we read it. `Safetensors::open` needs no such promise.
    let file = unsafe { Safetensors::map(path) }?;
    eprintln!("opened in {:.2?}", start.elapsed());

    let (mut elements, mut bytes, mut copied_bytes) = (0, 0, 0);
    println!("{:<56} {:<5} {:<14} {:>9} {:>14}", "name", "dtype", "shape", "alignment", "sum");
    for name in file.names() {
        let mapped = file.get(name)?;
        let info = mapped.memory_info();
        // Aligned for vector loads; a copy only if the file's own placement is not.
        let weights = mapped.try_optimize(1 << 30)?;
        if !weights.shares_storage_with(&mapped) {
            copied_bytes += info.logical_bytes;
        }
        let sum = match weights.downcast_ref::<f32>() {
            Ok(floats) => floats.sum(),
            Err(_) => weights.cast::<f64>()?.sum(),
        };
        let shape = format!("{:?}", weights.shape());
        println!("{name:<56} {:<5} {shape:<14} {:>9} {sum:>14.4}", info.dtype, info.alignment_bytes.min(64));
        elements += info.elements;
        bytes += info.logical_bytes;
    }
    let tensors = file.names().len();
    println!(
        "{tensors} tensors, {elements} elements, {bytes} bytes; aligning them copied {copied_bytes} bytes"
    );
    Ok(())
}
