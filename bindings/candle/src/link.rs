//! Cuts candle's graph at the outputs of blocks, and carries gradients across the cuts.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, DType, Layout, MetalStorage, Result, Shape, Storage, Tensor, Var,
    bail,
};

use crate::packing::{pack, unpack};
use crate::{lock, storage};

/// An operator whose value and gradient are both given to it.
struct Link<F> {
    /// Taken by the forward pass, so that the graph does not keep it.
    value: Mutex<Option<Tensor>>,
    backward: F,
}

/// A copy of `value` that hangs from `parent` in the graph. `backward` turns its gradient into the parent's.
fn link<F>(parent: &Tensor, value: &Tensor, backward: F) -> Result<Tensor>
where
    F: Fn(&Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
{
    let value = if storage::is_compact(value) { value.detach() } else { storage::copy(value)? };
    parent.apply_op1(Link { value: Mutex::new(Some(value)), backward })
}

macro_rules! forward_on {
    ($($method:ident: $device:ident($storage:ty)),*) => {$(
        fn $method(&self, _: &$storage, _: &Layout) -> Result<($storage, Shape)> {
            let Some(value) = lock(&self.value).take() else { bail!("a link was applied twice") };
            let (storage, layout) = value.storage_and_layout();
            let Storage::$device(copy) = storage.try_clone(layout)? else { bail!("a link spans two devices") };
            Ok((copy, value.shape().clone()))
        }
    )*};
}

impl<F: Fn(&Tensor) -> Result<Option<Tensor>>> CustomOp1 for Link<F> {
    fn name(&self) -> &'static str {
        "tensorheap-link"
    }

    forward_on!(cpu_fwd: Cpu(CpuStorage), cuda_fwd: Cuda(CudaStorage), metal_fwd: Metal(MetalStorage));

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)(gradient)
    }
}

/// A scalar whose backward pass starts from these outputs of a block, with the gradients that came to their cuts.
pub fn root<'t>(gradients: impl IntoIterator<Item = (&'t Tensor, Tensor)>) -> Result<Option<Tensor>> {
    let mut root: Option<Tensor> = None;
    for (tensor, gradient) in gradients {
        let zero = Tensor::zeros((), DType::F32, tensor.device())?;
        let term = link(&pack(tensor)?, &zero, move |_| Ok(Some(gradient.clone())))?;
        root = Some(match root {
            Some(root) => (term.to_device(root.device())? + root)?,
            None => term,
        });
    }
    Ok(root)
}

/// Where the gradients of one tape's outputs wait for the turn of their blocks.
#[derive(Clone, Default)]
pub struct Inbox(Arc<Mutex<Option<Waiting>>>);

/// An inbox has this only during its tape's backward pass.
struct Waiting {
    thread: ThreadId,
    /// By block, and by place among its outputs.
    gradients: BTreeMap<(usize, usize), Tensor>,
}

impl Inbox {
    /// A copy of a block's output that keeps none of its graph, and whose gradient comes here.
    pub fn cut(&self, block: usize, place: usize, output: &Tensor) -> Result<Tensor> {
        // candle differentiates only what hangs from a variable. An integer one gets no gradient of its own.
        let anchor = Var::zeros((), DType::U8, output.device())?;
        let inbox = self.clone();
        let backward = move |gradient: &Tensor| inbox.receive((block, place), gradient).map(|()| None);
        unpack(&link(&anchor, &pack(&output.detach())?, backward)?, output)
    }

    fn receive(&self, output: (usize, usize), gradient: &Tensor) -> Result<()> {
        let mut waiting = lock(&self.0);
        let Some(waiting) = waiting.as_mut().filter(|waiting| waiting.thread == thread::current().id())
        else {
            bail!(
                "a block's output can be differentiated only by its own tape: call `tape.backward(&loss)` in \
                 place of `loss.backward()` or `backward_step`, and `detach` what you carry to the next tape"
            );
        };
        let sum = match waiting.gradients.remove(&output) {
            Some(sum) => (sum + gradient.detach())?,
            None => gradient.detach(),
        };
        waiting.gradients.insert(output, sum);
        Ok(())
    }

    /// Accepts gradients from this thread, until the result is dropped.
    pub fn open(&self) -> OpenInbox {
        *lock(&self.0) = Some(Waiting { thread: thread::current().id(), gradients: BTreeMap::new() });
        OpenInbox(self.clone())
    }
}

pub struct OpenInbox(Inbox);

impl OpenInbox {
    pub fn bytes(&self) -> usize {
        lock(&self.0.0).iter().flat_map(|waiting| waiting.gradients.values()).map(storage::bytes).sum()
    }

    /// The gradients that reached a block's outputs, by place. Blocks take theirs last first.
    pub fn take(&self, block: usize) -> Vec<(usize, Tensor)> {
        let gradients = lock(&self.0.0).as_mut().map(|waiting| waiting.gradients.split_off(&(block, 0)));
        gradients.into_iter().flatten().map(|((_, place), gradient)| (place, gradient)).collect()
    }
}

impl Drop for OpenInbox {
    fn drop(&mut self) {
        *lock(&self.0.0) = None;
    }
}
