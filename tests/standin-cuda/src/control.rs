//! What a test says to the shared library and hears back. The two sides may have different allocators, so
//! nothing here owns memory.

use crate::device::{self, Device};
use crate::status::DEINITIALIZED;

/// A kind of device.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// Its memory. Only what is written takes memory of the host.
    pub capacity_bytes: usize,
    /// The unit of the virtual memory calls, or `None` for a device that lacks them.
    pub granularity: Option<usize>,
    /// Whether work runs as soon as it is queued, as on a GPU that keeps up with the host.
    pub is_eager: bool,
    /// Whether setting access and unmapping let all queued work run first, which `cuda.h` allows.
    pub maps_block: bool,
    /// Whether network cards can register memory from the virtual memory calls.
    pub has_rdma: bool,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            capacity_bytes: 8 << 30,
            granularity: Some(2 << 20),
            is_eager: false,
            maps_block: false,
            has_rdma: true,
        }
    }
}

/// The state of a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// The number of calls so far, which also serves as the time.
    pub now: u64,
    /// Calls in which the host waits for the device.
    pub host_waits: u64,
    /// Handles that were created for network cards to register.
    pub rdma_handles: u64,
    /// Pieces of work that have not run.
    pub queued: usize,
    /// Kernels that have run.
    pub kernels: u64,
    /// Physical device memory.
    pub held_bytes: usize,
    /// Page-locked host memory.
    pub pinned_bytes: usize,
    /// Address ranges, streams, events, modules, graphs and references to the context that are alive.
    pub objects: usize,
    pub(crate) ordinal: usize,
    pub(crate) failed_call: Option<&'static str>,
    pub(crate) violation: Option<&'static str>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Command {
    Plug(Spec),
    Report,
    RunUntil(u64),
    Fail(Option<(u64, u32)>),
    Deinitialize,
    TakeViolation,
}

#[unsafe(no_mangle)]
extern "C" fn standin_control(ordinal: usize, command: &Command, report: &mut Report) {
    let ordinal = if let Command::Plug(spec) = *command { device::plug(spec) } else { ordinal };
    let mut device = device::lock(ordinal).expect("a `Gpu` has a device");
    *report = describe(&device);
    match *command {
        Command::Plug(_) | Command::Report => {}
        Command::RunUntil(time) => device.run(|queued| queued.at <= time),
        Command::Fail(fault) => {
            device.fault = fault;
            device.failed_call = None;
        }
        Command::Deinitialize => device.sticky = Some(DEINITIALIZED),
        Command::TakeViolation => report.violation = device.violation.take().map(|text| &*text.leak()),
    }
}

fn describe(device: &Device) -> Report {
    Report {
        now: device.now,
        host_waits: device.host_waits,
        rdma_handles: device.rdma_handles,
        queued: device.streams.queue.len(),
        kernels: device.kernels,
        held_bytes: device.memory.held_bytes,
        pinned_bytes: device.memory.pinned_bytes,
        objects: device.objects(),
        ordinal: device.ordinal,
        failed_call: device.failed_call,
        violation: None,
    }
}
