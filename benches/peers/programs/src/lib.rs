//! Real programs as workloads. None knows which allocator it runs on. `../README.md` defines each.

mod convolution;
mod embedding;
mod patterns;
mod training;

use candle_core::{Result, Tensor};
use harness::{Workload, mix};

const WORKLOADS: &[Workload] = &[
    Workload::new("real/candle_minilm", |meter| embedding::run(meter).expect("embedding failed")),
    Workload::new("real/candle_training", |meter| training::run(meter).expect("training failed")),
    Workload::new("real/burn_training", convolution::run),
    Workload::new("real/regex_compile", patterns::run),
];

/// Runs the workload that the command line names, or lists them all.
pub fn main() -> std::process::ExitCode {
    harness::main(WORKLOADS)
}

/// Adds every bit of a tensor to a checksum.
fn mix_tensor(checksum: u64, tensor: &Tensor) -> Result<u64> {
    let elements = tensor.flatten_all()?.to_vec1::<f32>()?;
    assert!(elements.iter().all(|element| element.is_finite()));
    Ok(elements.iter().map(|element| element.to_bits().into()).fold(checksum, mix))
}
