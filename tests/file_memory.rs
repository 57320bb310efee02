//! Reading and saving keep to the budget. One test in a file of its own, since the heap's peak is the process's.
#![cfg(all(feature = "files", target_os = "linux", target_pointer_width = "64"))]

use std::fs::{self, File};
use tensorheap::arena::{Budget, Budgeted};
use tensorheap::tensor::files::{Safetensors, read_npy_in, save_npy};
use tensorheap::{Result, TensorHeap};

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

const MIB: usize = 1 << 20;

#[test]
fn fortran_order_takes_the_tensor_and_a_buffer_and_the_budget_counts_both() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("large.npy");
    let text = "{'descr': '>f8', 'fortran_order': True, 'shape': (2048, 2048)}";
    let header = [&b"\x93NUMPY\x01\x00"[..], &[text.len() as u8, 0], text.as_bytes()].concat();
    fs::write(&path, &header)?;
    File::options().write(true).open(&path)?.set_len((header.len() + 32 * MIB) as u64)?;
    let heap_peak = || tensorheap::stats().peak_bytes / MIB;

    assert_eq!(Safetensors::open(&path)?.shape("large")?, [2048, 2048]);
    assert!(read_npy_in(&path, Budgeted::new(TensorHeap, Budget::new(MIB))).is_err());
    assert!(heap_peak() < 12, "{} MiB were in use under a budget of 1 MiB", heap_peak());

    let budget = Budget::new(100 * MIB);
    let tensor = read_npy_in(&path, Budgeted::new(TensorHeap, budget.clone()))?;
    assert_eq!((budget.stats().live_bytes, budget.stats().peak_bytes), (32 * MIB, 33 * MIB));
    save_npy(&path, &tensor.transpose(0, 1)?)?;
    assert_eq!(budget.stats().peak_bytes, 33 * MIB);
    assert!(heap_peak() < 32 + 12, "{} MiB were in use for a tensor of 32 MiB", heap_peak());
    Ok(())
}
