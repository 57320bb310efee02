//! Just enough of cuBLAS for one product of dense matrices through cudarc's wrapper.

#![allow(non_snake_case)]

use std::mem::MaybeUninit;

use crate::api::current;
use crate::clock::Moment;
use crate::device::{self, Handle, Work};
use crate::memory::Memory;
use crate::status::{INVALID_CONTEXT, Outcome, require};

/// `c = a * b`, all in column-major order.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    addresses: [u64; 3],
    sizes: [usize; 3],
}

impl Product {
    pub fn run(&self, memory: &mut Memory, moment: &Moment) -> Outcome {
        let ([a, b, c], [m, n, k]) = (self.addresses, self.sizes);
        let mut matrix = |address, len: usize| -> Outcome<Vec<f32>> {
            let mut bytes = vec![0; 4 * len];
            memory.read(address, &mut bytes, moment)?;
            Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
        };
        let (a, b) = (matrix(a, m * k)?, matrix(b, k * n)?);
        let element = |at: usize| (0..k).map(|i| a[at % m + i * m] * b[i + at / m * k]).sum::<f32>();
        memory.write(c, &(0..m * n).map(element).flat_map(f32::to_le_bytes).collect::<Vec<_>>(), moment)
    }
}

/// A cuBLAS handle holds only its stream.
#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(out: &mut MaybeUninit<Box<Handle>>) -> u32 {
    out.write(Box::new(0));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(_blas: Box<Handle>) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(blas: &mut Handle, stream: Handle) -> u32 {
    *blas = stream;
    0
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cublasSgemm_v2(
    stream: &Handle, transpose_a: u32, transpose_b: u32, m: u32, n: u32, k: u32,
    alpha: &f32, a: u64, lda: u32, b: u64, ldb: u32, beta: &f32, c: u64, ldc: u32,
) -> u32 {
    let Some(mut device) = current().and_then(device::lock) else { return INVALID_CONTEXT };
    device.serve("cublasSgemm_v2", |device| {
        let is_plain = (transpose_a, transpose_b, *alpha, *beta, lda, ldb, ldc) == (0, 0, 1.0, 0.0, m, k, m);
        require(is_plain, "only plain products are known")?;
        let sizes = [m, n, k].map(|size| size as usize);
        device.submit(*stream, Work::Product(Product { addresses: [a, b, c], sizes }))
    })
}
