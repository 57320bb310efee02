//! The tensor on the host.
#![cfg(feature = "tensor")]

#[cfg(feature = "ndarray")]
mod chains;
#[cfg(feature = "files")]
mod files;
mod kernels;
#[cfg(feature = "ndarray")]
mod oracle;
mod rounding;
mod shapes;
mod storage;
#[path = "../arena/strict.rs"]
mod strict;

/// Calls the generic function once for each element type.
macro_rules! for_each_element {
    ($function:ident) => {
        crate::for_each_element!($function; bool, u8, i8, u16, i16, u32, i32, u64, i64, f32, f64,
            tensorheap::half::f16, tensorheap::half::bf16)
    };
    ($function:ident; $($type:ty),*) => {{ $($function::<$type>();)* }};
}
use for_each_element;

/// Small values, exact in every element type, that repeat with no period that a shape is likely to have.
fn pattern<T: tensorheap::tensor::Element>(index: usize) -> T {
    use tensorheap::tensor::Element;
    ((index * 7 % 101 * (index % 3)) as u8 / 2).cast()
}

/// The text of the error that `outcome` must be.
fn message<T>(outcome: tensorheap::Result<T>) -> String {
    outcome.err().expect("expected an error").to_string()
}
