//! The memory behind candle's tensors.

use std::collections::HashMap;

use candle_core::{CpuStorage, Result, Storage, Tensor};

/// The same for all views of one storage, for as long as it lives.
pub fn address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

/// The bytes of a contiguous copy, and so of a gradient.
pub fn dense_bytes(tensor: &Tensor) -> usize {
    tensor.elem_count().saturating_mul(tensor.dtype().size_in_bytes())
}

/// The bytes of the whole storage. A device does not tell, so there it is as far as this view reaches.
pub fn bytes(tensor: &Tensor) -> usize {
    let (storage, layout) = tensor.storage_and_layout();
    let elements = match &*storage {
        Storage::Cpu(CpuStorage::U8(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::U32(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::I16(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::I32(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::I64(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::F8E4M3(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::BF16(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::F16(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::F32(values)) => values.capacity(),
        Storage::Cpu(CpuStorage::F64(values)) => values.capacity(),
        _ if tensor.elem_count() == 0 => 0,
        _ => {
            let last = layout.dims().iter().zip(layout.stride()).map(|(len, stride)| (len - 1) * stride);
            layout.start_offset() + last.sum::<usize>() + 1
        }
    };
    elements * tensor.dtype().size_in_bytes()
}

/// Whether the tensor is known to be all of its storage, in order.
pub fn is_compact(tensor: &Tensor) -> bool {
    tensor.device().is_cpu() && tensor.is_contiguous() && bytes(tensor) == dense_bytes(tensor)
}

/// The same values in new storage of just their size, with no graph.
pub fn copy(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().force_contiguous()
}

/// A set of storages. It keeps them alive, but no graph, so their addresses stay theirs.
#[derive(Debug, Default)]
pub struct Storages(HashMap<usize, Tensor>);

impl Storages {
    pub fn contains(&self, tensor: &Tensor) -> bool {
        self.0.contains_key(&address(tensor))
    }

    /// Adds the tensors' storages, and gives the bytes of those that are new.
    pub fn add<'t>(&mut self, tensors: impl IntoIterator<Item = &'t Tensor>) -> usize {
        let new = |tensor: &&Tensor| self.0.insert(address(tensor), tensor.detach()).is_none();
        tensors.into_iter().filter(new).map(bytes).sum()
    }
}
