//! Tensor files. `.ci/checks/tensor-files` holds them against Python's numpy and safetensors.

mod dtypes;
mod formats;
mod npy;
mod npz;
mod safetensors;
mod saving;
mod shards;

use crate::message;
use std::fs;
use std::io::Write;
use std::path::Path;
use tensorheap::TensorHeap;
use tensorheap::arena::{Budget, Budgeted};
use tensorheap::tensor::files::{Safetensors, read_npy, save_npy, save_safetensors};
use tensorheap::tensor::{AnyTensor, Tensor};
use zip::CompressionMethod::{self, Deflated, Stored};

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn plain_npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    npy(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n"), data)
}

fn npy_from_bytes(content: &[u8]) -> tensorheap::Result<AnyTensor> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(content)?;
    read_npy(&file)
}

fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn one_tensor(dtype: &str, shape: &str, offsets: &str, data: &[u8]) -> Vec<u8> {
    safetensors(&format!(r#"{{"x":{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}}}"#), data)
}

fn map(path: &Path) -> Safetensors {
    // SAFETY: each test has a folder of its own, and only ever replaces its files.
    unsafe { Safetensors::map(path) }.unwrap()
}

fn zip(members: &[(&str, &[u8])], method: CompressionMethod) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, data) in members {
        archive
            .start_file(name, zip::write::SimpleFileOptions::default().compression_method(method))
            .unwrap();
        archive.write_all(data).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn values(tensor: tensorheap::Result<AnyTensor>) -> Vec<f64> {
    tensor.unwrap().cast().unwrap().iter().collect()
}

/// The status that `work` gives a forked child.
#[cfg(target_os = "linux")]
fn in_child(work: impl FnOnce() -> i32) -> i32 {
    let mut status = 0;
    // SAFETY: the child takes no lock but the allocators', which both handle forks, and never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(work());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert!(libc::WIFEXITED(status));
    libc::WEXITSTATUS(status)
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names = Vec::from_iter(
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    names.sort();
    names
}
