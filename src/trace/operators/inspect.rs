//! Views of an operator trace's entries, for reports and rules.

use std::fmt;

use super::{Op, OpTrace, Role};

/// One operator of an [`OpTrace`].
///
/// ```
/// use tensorheap::trace::TraceBuilder;
///
/// let mut step = TraceBuilder::new();
/// let x = step.argument("x", &[8, 128], "f32");
/// step.op("sum", &[x], &[8]);
/// let trace = step.finish()?;
///
/// let sum = trace.operators().last().unwrap();
/// assert_eq!((sum.name(), sum.line(), sum.cost_ns()), ("sum", 2, None));
/// assert_eq!(sum.inputs().next().unwrap().name(), "x");
/// assert_eq!(sum.outputs().next().unwrap().bytes(), 32);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Operator<'a> {
    trace: &'a OpTrace,
    op: &'a Op,
}

impl<'a> Operator<'a> {
    /// Its name, as the trace gives it. It may hold control characters.
    pub fn name(self) -> &'a str {
        self.trace.op_name(self.op)
    }

    /// Its line in the file, or its place in a built trace, counted from 1.
    pub fn line(self) -> u64 {
        self.op.line.into()
    }

    /// How long it runs, if the trace says.
    pub fn cost_ns(self) -> Option<u64> {
        self.op.cost_ns
    }

    /// The tensors that it reads, or that it deletes or clears.
    pub fn inputs(self) -> impl ExactSizeIterator<Item = TensorInfo<'a>> {
        self.trace.inputs(self.op).iter().map(|&tensor| self.trace.tensor_info(tensor))
    }

    /// The tensors that it defines.
    pub fn outputs(self) -> impl ExactSizeIterator<Item = TensorInfo<'a>> {
        self.op.outputs.clone().map(|tensor| self.trace.tensor_info(tensor))
    }
}

impl fmt::Debug for Operator<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").field("name", &self.name()).field("line", &self.line()).finish()
    }
}

/// One tensor of an [`OpTrace`].
///
/// ```
/// use tensorheap::trace::TraceBuilder;
///
/// let mut step = TraceBuilder::new();
/// step.argument("x", &[8, 128], "torch.bfloat16");
/// let trace = step.finish()?;
///
/// let x = trace.estimate().live_at_peak()[0];
/// assert_eq!((x.name(), x.shape(), x.dtype(), x.bytes()), ("x", &[8, 128][..], "bf16", 2048));
/// assert_eq!((x.device(), x.made_by().name(), x.is_alias()), ("cpu", "argument", false));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct TensorInfo<'a> {
    trace: &'a OpTrace,
    tensor: u32,
}

impl<'a> TensorInfo<'a> {
    /// Its name, as the trace gives it. It may hold control characters.
    pub fn name(self) -> &'a str {
        self.trace.tensor_name(self.tensor)
    }

    /// Its dimensions.
    pub fn shape(self) -> &'a [u64] {
        self.trace.shape(self.tensor)
    }

    /// Its element type, in the short spelling: `f32`, `bf16`, `i64`.
    pub fn dtype(self) -> &'static str {
        self.trace.tensors[self.tensor as usize].dtype.name()
    }

    /// The size of its elements. For an alias, this is not the size of the storage that it shares.
    pub fn bytes(self) -> u64 {
        self.trace.tensor_bytes(self.tensor)
    }

    /// The device that holds its storage.
    pub fn device(self) -> &'a str {
        self.trace.devices.get(self.trace.storage_of(self.tensor).device.into())
    }

    /// What its storage is for.
    pub fn role(self) -> Role {
        self.trace.storage_of(self.tensor).role
    }

    /// Whether it shares the storage of an earlier tensor.
    pub fn is_alias(self) -> bool {
        self.trace.storage_of(self.tensor).owner != self.tensor
    }

    /// The operator that defines it.
    pub fn made_by(self) -> Operator<'a> {
        let index = if self.is_alias() {
            self.trace.ops.partition_point(|op| op.outputs.end <= self.tensor)
        } else {
            self.trace.storage_of(self.tensor).made_by as usize
        };
        self.trace.operator(index)
    }
}

impl fmt::Debug for TensorInfo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}{:?}", self.name(), self.dtype(), self.shape())
    }
}

impl OpTrace {
    /// The operators in order, with `argument`, `del` and `clear` among them. See [`Operator`].
    pub fn operators(&self) -> impl ExactSizeIterator<Item = Operator<'_>> {
        self.ops.iter().map(|op| Operator { trace: self, op })
    }

    pub(super) fn operator(&self, index: usize) -> Operator<'_> {
        Operator { trace: self, op: &self.ops[index] }
    }

    pub(super) fn tensor_info(&self, tensor: u32) -> TensorInfo<'_> {
        TensorInfo { trace: self, tensor }
    }
}
