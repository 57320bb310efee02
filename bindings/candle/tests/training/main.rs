//! One program for all the tests, since each takes long to link with candle.

mod budgets;
mod datasets;
mod gradients;
mod memory;
mod micro_batches;
mod refusals;
mod transformer;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use tensorheap_candle::{Budget, Trainer, TrainerOptions, set_seed};

use transformer::Pass;

const CPU: &Device = &Device::Cpu;
const MIB: usize = 1 << 20;

fn random(dims: &[usize]) -> Tensor {
    Tensor::randn(0f32, 0.3, dims, CPU).unwrap()
}

fn variable(dims: &[usize]) -> Var {
    Var::from_tensor(&random(dims)).unwrap()
}

fn matrices(count: usize, width: usize) -> Vec<Var> {
    (0..count).map(|_| variable(&[width, width])).collect()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("it should have failed").to_string();
    assert!(message.contains(words), "{message}");
}

/// `tolerance` is a share of each gradient's largest element.
#[track_caller]
fn assert_same(variables: &[Var], ours: &GradStore, plain: &GradStore, tolerance: f64) {
    for variable in variables {
        let (ours, plain) = (ours.get(variable).unwrap(), plain.get(variable).unwrap());
        assert_eq!((ours.dtype(), ours.dims(), ours.track_op()), (plain.dtype(), plain.dims(), false));
        let (ours, plain) = (values(ours), values(plain));
        let largest = plain.iter().fold(0f64, |largest, value| largest.max(value.abs()));
        assert!(largest > 0.0);
        for (ours, plain) in ours.iter().zip(plain) {
            assert!((ours - plain).abs() <= tolerance * largest, "{ours} is not {plain}");
        }
    }
}

/// A trainer with room for everything, until it is squeezed.
struct Rig {
    budget: Budget,
    trainer: Trainer,
    variables: Vec<Var>,
}

impl Rig {
    fn new(variables: &[Var]) -> Self {
        Self::with(TrainerOptions::new(), variables)
    }

    fn with(options: TrainerOptions, variables: &[Var]) -> Self {
        let budget = Budget::new(1024 * MIB);
        let trainer = options.build(&budget, variables.to_vec()).unwrap();
        Self { budget, trainer, variables: variables.to_vec() }
    }

    /// Has one more graph dropped, if there is one.
    fn squeeze_once(&self) -> bool {
        self.budget.charge(self.budget.free_bytes() + 1).is_ok()
    }

    fn squeeze(&self) {
        while self.squeeze_once() {}
    }

    fn gradients<'a>(
        &'a self,
        squeeze: bool,
        loss: impl Fn(&mut Pass<'a>) -> Result<Tensor>,
    ) -> Result<GradStore> {
        let mut pass = Pass(Some(self.trainer.tape()?));
        let loss = loss(&mut pass)?;
        if squeeze {
            self.squeeze();
        }
        pass.0.unwrap().backward(&loss)
    }

    /// Compares with plain candle, once with every graph kept and once with every graph dropped.
    #[track_caller]
    fn assert_plain<'a>(&'a self, tolerance: f64, loss: impl Fn(&mut Pass<'a>) -> Result<Tensor>) {
        set_seed(1);
        let plain = loss(&mut Pass(None)).unwrap().backward().unwrap();
        let [kept, dropped] = [false, true].map(|squeeze| {
            set_seed(1);
            let before = self.trainer.stats().recomputations;
            let ours = self.gradients(squeeze, &loss).unwrap();
            assert_eq!(self.trainer.stats().recomputations > before, squeeze);
            assert_same(&self.variables, &ours, &plain, tolerance);
            ours
        });
        assert_same(&self.variables, &dropped, &kept, 0.0);
    }
}
