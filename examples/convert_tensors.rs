//! Converts between `.npy` and safetensors files.
//!
//! ```text
//! cargo run --features files --example convert_tensors -- weight.npy bias.npy layer.safetensors
//! cargo run --features files --example convert_tensors -- layer.safetensors folder
//! ```

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tensorheap::tensor::AnyTensor;
use tensorheap::tensor::files::{Safetensors, read_npy, save_npy, save_safetensors};
use tensorheap::{Error, Result};

fn main() -> ExitCode {
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let Some((output, inputs @ [_, ..])) = paths.split_last() else {
        eprintln!("usage: convert_tensors (FILE.npy | FILE.safetensors)... (OUTPUT.safetensors | FOLDER)");
        return ExitCode::from(2);
    };
    let outcome = convert(inputs, output).inspect_err(|error| eprintln!("error: {error}"));
    ExitCode::from(u8::from(outcome.is_err()))
}

fn is_safetensors(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors")
}

fn convert(inputs: &[PathBuf], output: &Path) -> Result<()> {
    let mut tensors: Vec<(String, AnyTensor)> = Vec::new();
    for input in inputs {
        if is_safetensors(input) {
            let file = Safetensors::open(input)?;
            for name in file.names() {
                tensors.push((name.to_owned(), file.get(name)?));
            }
        } else {
            tensors.push((input.file_stem().unwrap_or_default().display().to_string(), read_npy(input)?));
        }
    }
    if is_safetensors(output) {
        return save_safetensors(output, tensors, &[("converted_by", "tensorheap")]);
    }
    // Names come from the files, so one must not lead out of the folder, or onto another's file.
    let mut seen = std::collections::HashSet::new();
    if let Some((name, _)) =
        tensors.iter().find(|(name, _)| name.contains(['/', '\\', ':']) || !seen.insert(name))
    {
        return Err(Error::other(format!("the tensor {name:?} cannot have a file of that name")));
    }
    std::fs::create_dir_all(output)?;
    tensors.iter().try_for_each(|(name, tensor)| save_npy(output.join(format!("{name}.npy")), tensor))
}
