//! What a step's peak is made of, what PyTorch would reserve for it, and whether a GPU holds that.

use std::io::{self, Write};

use clap::Args;
use serde::Serialize;

use super::report::{self, bar, share};
use crate::trace::pytorch::{self, Mode, Replay};
use crate::trace::{AllocTrace, Bytes, OpTrace, Role, TensorInfo};
use crate::{Error, Result};

#[derive(Args, Clone, Copy)]
#[group(skip)]
pub struct Gpu {
    /// Say whether it fits a GPU of this size under PyTorch, such as 24GiB
    #[arg(long, value_name = "BYTES", value_parser = capacity)]
    pub gpu: Option<Bytes>,
    /// What to leave for the CUDA context and the workspaces of cuBLAS and cuDNN
    #[arg(long, value_name = "BYTES", default_value = "1GiB")]
    pub allowance: Bytes,
}

/// A size for which a small bare number is surely meant in GiB.
pub fn capacity(text: &str) -> Result<Bytes> {
    match text.parse()? {
        Bytes(bytes @ ..1024) => Err(Error::InvalidArgument(format!("give it a unit, as in {bytes}GiB"))),
        bytes => Ok(bytes),
    }
}

/// Its fields are keys of `--json`.
#[derive(Serialize)]
pub struct Verdict {
    weights_bytes: u64,
    gradients_bytes: u64,
    optimizer_bytes: u64,
    activations_bytes: u64,
    pytorch_reserved_bytes: u64,
    pytorch_expandable_bytes: u64,
    allowance_bytes: u64,
    gpu_bytes: Option<u64>,
    fits: Option<bool>,
}

impl Verdict {
    pub fn new(at_peak: &[TensorInfo<'_>], allocations: &AllocTrace, Gpu { gpu, allowance }: Gpu) -> Self {
        let sum =
            |role| at_peak.iter().filter(|tensor| tensor.role() == role).map(|tensor| tensor.bytes()).sum();
        let reserved = |mode| pytorch::replay(allocations, mode, None).peak_reserved_bytes;
        let pytorch_reserved_bytes = reserved(Mode::Default);
        Self {
            weights_bytes: sum(Role::Weight),
            gradients_bytes: sum(Role::Gradient),
            optimizer_bytes: sum(Role::Optimizer),
            activations_bytes: sum(Role::Activation),
            pytorch_reserved_bytes,
            pytorch_expandable_bytes: reserved(Mode::Expandable),
            allowance_bytes: allowance.0,
            gpu_bytes: gpu.map(|gpu| gpu.0),
            fits: gpu.map(|gpu| pytorch_reserved_bytes.saturating_add(allowance.0) <= gpu.0),
        }
    }

    pub fn has_roles(&self) -> bool {
        self.weights_bytes + self.gradients_bytes + self.optimizer_bytes > 0
    }

    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let parts = [
            ("weights", self.weights_bytes),
            ("gradients", self.gradients_bytes),
            ("optimizer state and update", self.optimizer_bytes),
            ("activations", self.activations_bytes),
        ];
        let peak = parts.iter().map(|&(_, bytes)| bytes).sum();
        let row = |name: &str, bytes, note: &str| [name.into(), Bytes(bytes).to_string(), note.into()];
        let mut rows = vec![row("tensors at the peak", peak, "")];
        rows.extend(parts.iter().filter(|_| self.has_roles()).map(|&(name, bytes)| {
            row(&format!("  {name}"), bytes, &format!("{:>6} {}", share(bytes, peak), bar(bytes, peak)))
        }));
        rows.extend([
            row("PyTorch would reserve", self.pytorch_reserved_bytes, ""),
            row("  with expandable segments", self.pytorch_expandable_bytes, ""),
            row("allowance", self.allowance_bytes, "for the CUDA context and workspaces"),
        ]);
        report::table(out, "<><", &rows)?;

        let needs = |reserved: u64| Bytes(reserved.saturating_add(self.allowance_bytes));
        let (needed, expandable) = (needs(self.pytorch_reserved_bytes), needs(self.pytorch_expandable_bytes));
        let Some(gpu) = self.gpu_bytes.map(Bytes) else {
            return writeln!(out, "\nIt needs a GPU of {needed}.");
        };
        let verb = if needed <= gpu { "fits" } else { "does not fit" };
        writeln!(out, "\nIt {verb}: it needs {needed}, and the GPU has {gpu}.")?;
        if (expandable..needed).contains(&gpu) {
            writeln!(out, "It would fit with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")?;
        }
        Ok(())
    }
}

/// What PyTorch reserves from each operator on.
pub fn curve(trace: &OpTrace, allocations: &AllocTrace) -> Vec<(usize, u64)> {
    let lines: Vec<_> = trace.operators().map(|operator| operator.line()).collect();
    let mut replay = Replay::new(allocations, Mode::Default, None);
    let point = |event| {
        replay.run_to(event + 1);
        (lines.partition_point(|&line| line < allocations.line(event)), replay.reserved_bytes())
    };
    (0..allocations.events().len()).map(point).collect()
}
