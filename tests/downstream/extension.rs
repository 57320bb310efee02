//! The Python extension that `forking.py` imports.

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

#[pyo3::pymodule]
mod extension {
    use std::hint::black_box;

    use pyo3::prelude::*;

    /// Bytes on the heap, all of one value.
    #[pyclass(frozen)]
    struct Buffer {
        bytes: Vec<u8>,
        value: u8,
    }

    #[pymethods]
    impl Buffer {
        #[new]
        fn new(python: Python<'_>, len: usize, value: u8) -> Self {
            Self { bytes: python.detach(|| vec![value; len]), value }
        }

        fn is_intact(&self) -> bool {
            self.bytes == vec![self.value; self.bytes.len()]
        }
    }

    /// Allocates in every tier without the interpreter's lock, so that a fork can come at any point of it.
    #[pyfunction]
    fn churn(python: Python<'_>, rounds: usize) {
        python.detach(|| {
            for _ in 0..rounds {
                black_box((3..24).map(|shift| Vec::<u8>::with_capacity(1 << shift)).collect::<Vec<_>>());
            }
        });
    }

    #[pyfunction]
    fn live_bytes() -> usize {
        tensorheap::stats().live_bytes
    }
}
