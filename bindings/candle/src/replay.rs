//! Random numbers that a recomputed block draws again. candle's generator cannot be rewound.

use std::cell::Cell;

use candle_core::{Result, Tensor, bail};
use fastrand::Rng;

thread_local! {
    static GENERATOR: Cell<u64> = Cell::new(fastrand::u64(..));
    static REPLAYING: Cell<bool> = const { Cell::new(false) };
}

/// Seeds this thread's [`dropout`] and [`next_seed`], which otherwise start at random.
pub fn set_seed(seed: u64) {
    GENERATOR.set(seed);
}

/// A seed for a generator of your own. A block that is recomputed gets the same ones again.
pub fn next_seed() -> u64 {
    let mut generator = Rng::with_seed(GENERATOR.get());
    let seed = generator.u64(..);
    GENERATOR.set(generator.get_seed());
    seed
}

/// Whether this thread is recomputing a block, and so should skip side effects such as logging.
pub fn is_replay() -> bool {
    REPLAYING.get()
}

/// As `candle_nn::ops::dropout`, but a block that is recomputed drops the same elements again.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
///
/// let ones = Tensor::ones(1000, DType::F32, &Device::Cpu)?;
/// let values = tensorheap_candle::dropout(&ones, 0.5)?.to_vec1::<f32>()?;
/// assert!(values.contains(&0.0) && values.contains(&2.0));
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Errors
/// If `probability` is not at least 0 and below 1.
pub fn dropout(tensor: &Tensor, probability: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&probability) {
        bail!("the probability of dropout must be at least 0 and below 1, not {probability}");
    }
    if probability == 0.0 {
        return Ok(tensor.clone());
    }
    let mut generator = Rng::with_seed(next_seed());
    let keep: Vec<_> = (0..tensor.elem_count()).map(|_| u8::from(generator.f32() >= probability)).collect();
    let keep = Tensor::from_vec(keep, tensor.shape(), tensor.device())?.to_dtype(tensor.dtype())?;
    tensor * (keep / (1.0 - f64::from(probability)))?
}

/// Where this thread's generator stood.
#[derive(Clone, Copy)]
pub struct Bookmark(u64);

impl Bookmark {
    pub fn here() -> Self {
        Self(GENERATOR.get())
    }

    /// Runs `block` from this point, and then goes on as if it had not run.
    pub fn replay<T>(self, block: impl FnOnce() -> T) -> T {
        struct Resume(u64, bool);
        impl Drop for Resume {
            fn drop(&mut self) {
                GENERATOR.set(self.0);
                REPLAYING.set(self.1);
            }
        }
        let _resume = Resume(GENERATOR.replace(self.0), REPLAYING.replace(true));
        block()
    }
}
