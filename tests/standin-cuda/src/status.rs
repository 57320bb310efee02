//! How a call can fail.

pub(crate) const INVALID_VALUE: u32 = 1;
/// `CUDA_ERROR_OUT_OF_MEMORY`.
pub const OUT_OF_MEMORY: u32 = 2;
/// `CUDA_ERROR_DEINITIALIZED`.
pub const DEINITIALIZED: u32 = 4;
pub(crate) const INVALID_DEVICE: u32 = 101;
pub(crate) const INVALID_CONTEXT: u32 = 201;
pub(crate) const NOT_FOUND: u32 = 500;
pub(crate) const NOT_READY: u32 = 600;
/// `CUDA_ERROR_ILLEGAL_ADDRESS`. It is sticky: the device runs nothing more, and every later call gives it.
pub const ILLEGAL_ADDRESS: u32 = 700;
pub(crate) const CAPTURE_INVALIDATED: u32 = 901;
pub(crate) const CAPTURE_UNJOINED: u32 = 904;
pub(crate) const CAPTURE_IMPLICIT: u32 = 906;

#[derive(Debug)]
pub(crate) enum Refusal {
    /// An answer that a correct caller may get.
    Code(u32),
    /// The caller broke the contract.
    Violation(String),
}

pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

impl From<&str> for Refusal {
    fn from(rule: &str) -> Self {
        Self::Violation(rule.to_owned())
    }
}

impl From<String> for Refusal {
    fn from(rule: String) -> Self {
        Self::Violation(rule)
    }
}

pub(crate) fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
