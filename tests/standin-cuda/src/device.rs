//! A device: its memory, its streams, and running the one against the other.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, RwLock};

use crate::blas::Product;
use crate::clock::{Clock, Moment};
use crate::control::Spec;
use crate::memory::{Kind, Memory};
use crate::peers::Debt;
use crate::ptx::{Kernel, Launch};
use crate::status::{ILLEGAL_ADDRESS, INVALID_CONTEXT, INVALID_DEVICE, INVALID_VALUE, Outcome, Refusal};
use crate::streams::{Captured, Queued, Streams};

/// Devices are never unplugged, so an ordinal is never used twice.
static DEVICES: LazyLock<RwLock<Vec<&'static Mutex<Device>>>> =
    LazyLock::new(|| RwLock::new(vec![Device::leak(0, Spec::default())]));

pub(crate) fn plug(spec: Spec) -> usize {
    let mut devices = DEVICES.write().unwrap();
    let ordinal = devices.len();
    devices.push(Device::leak(ordinal, spec));
    ordinal
}

pub(crate) fn count() -> usize {
    DEVICES.read().unwrap().len()
}

pub(crate) fn lock(ordinal: usize) -> Option<MutexGuard<'static, Device>> {
    let device = *DEVICES.read().unwrap().get(ordinal)?;
    Some(device.lock().unwrap())
}

/// Serves a call on a device, and tells the others what the host has learnt of their work.
pub(crate) fn serve(
    ordinal: Option<usize>,
    name: &'static str,
    call: impl FnOnce(&mut Device) -> Outcome,
) -> u32 {
    let Some(ordinal) = ordinal else { return INVALID_CONTEXT };
    let Some(mut device) = lock(ordinal) else { return INVALID_DEVICE };
    let status = device.serve(name, call);
    let Device { debts, streams, .. } = &mut *device;
    let paid: Vec<_> = debts.extract_if(.., |debt| streams.seen.has(debt.tick)).collect();
    drop(device);
    paid.iter().for_each(|debt| lock(debt.ordinal).unwrap().streams.seen.join(&debt.work));
    status
}

/// Names a context, stream, event, module, function, graph or physical allocation, and tells its device.
pub(crate) type Handle = u64;

pub(crate) fn handle(ordinal: usize, number: u64) -> Handle {
    (ordinal as u64 + 1) << 32 | number
}

pub(crate) fn owner(handle: Handle) -> Option<usize> {
    ((handle >> 32) as usize).checked_sub(1)
}

#[derive(Clone, Debug)]
pub(crate) enum Work {
    /// The place of an event.
    Marker,
    Set {
        to: u64,
        len: usize,
        value: u8,
    },
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
    /// A copy from pageable memory, which the driver read during the call.
    Store {
        to: u64,
        bytes: Vec<u8>,
    },
    /// A copy to pageable memory, which the call waits for and collects from [`Device::fetched`].
    Fetch {
        from: u64,
        len: usize,
    },
    /// By `cuMemFreeAsync`.
    Free(u64),
    Kernel(Launch),
    Product(Product),
}

#[derive(Debug, Default)]
pub(crate) struct Device {
    pub ordinal: usize,
    pub memory: Memory,
    pub streams: Streams,
    pub modules: HashMap<Handle, HashMap<String, Arc<Kernel>>>,
    /// Each with its module.
    pub functions: HashMap<Handle, (Handle, Arc<Kernel>)>,
    /// Graphs and their executable forms.
    pub graphs: HashMap<Handle, Vec<Captured>>,
    pub context_references: usize,
    pub fetched: Vec<u8>,
    pub now: u64,
    pub host_waits: u64,
    pub rdma_handles: u64,
    pub kernels: u64,
    pub fault: Option<(u64, u32)>,
    pub failed_call: Option<&'static str>,
    /// What every call answers from now on.
    pub sticky: Option<u32>,
    pub debts: Vec<Debt>,
    pub violation: Option<String>,
}

impl Device {
    fn leak(ordinal: usize, spec: Spec) -> &'static Mutex<Self> {
        let device = Self { ordinal, memory: Memory::new(ordinal, spec), ..Self::default() };
        Box::leak(Box::new(Mutex::new(device)))
    }

    /// Serves one call of the driver's interface, unless a fault is due.
    pub fn serve(&mut self, name: &'static str, call: impl FnOnce(&mut Self) -> Outcome) -> u32 {
        self.now += 1;
        if let Some(code) = self.sticky {
            return code;
        }
        match self.fault.take() {
            Some((0, code)) => {
                self.failed_call = Some(name);
                if code == ILLEGAL_ADDRESS {
                    self.sticky = Some(code);
                    self.streams.queue.clear();
                    return code;
                }
                // A capture ends even if it fails to give a graph.
                if name != "cuStreamEndCapture" {
                    return code;
                }
                self.streams.void_captures();
            }
            later => self.fault = later.map(|(calls, code)| (calls - 1, code)),
        }
        let outcome = call(self);
        if self.memory.spec.is_eager {
            self.run(|_| true);
        }
        self.status(name, outcome)
    }

    fn status(&mut self, name: &str, outcome: Outcome) -> u32 {
        match outcome {
            Ok(()) => 0,
            Err(Refusal::Code(code)) => code,
            Err(Refusal::Violation(rule)) => {
                self.violation.get_or_insert(format!("{name}: {rule}"));
                INVALID_VALUE
            }
        }
    }

    /// A value that no other object has had. Streams, whose values do come back, count down instead.
    pub fn new_handle(&self) -> Handle {
        handle(self.ordinal, self.now)
    }

    pub fn objects(&self) -> usize {
        let own = self.modules.len() + self.graphs.len() + self.context_references;
        own + self.memory.ranges() + self.streams.objects()
    }

    pub fn submit(&mut self, stream: Handle, work: Work) -> Outcome {
        if let Work::Set { to: 0, .. }
        | Work::Store { to: 0, .. }
        | Work::Fetch { from: 0, .. }
        | Work::Copy { to: 0, .. }
        | Work::Copy { from: 0, .. } = work
        {
            return Err(Refusal::Code(INVALID_VALUE));
        }
        self.streams.submit(stream, work, self.now, self.now)
    }

    /// The host waits for `work`, and no other runs.
    pub fn wait_for(&mut self, work: &Clock) {
        self.host_waits += 1;
        self.run(|queued| work.has(queued.moment.tick));
        self.streams.seen.join(work);
    }

    /// Runs the chosen work, which must include all that it is ordered after.
    pub fn run(&mut self, chosen: impl Fn(&Queued) -> bool) {
        let due: Vec<_> = self.streams.queue.extract_if(.., |queued| chosen(queued)).collect();
        for Queued { work, moment, .. } in due {
            let outcome = self.perform(&work, &moment);
            self.status("queued work", outcome);
            self.streams.done.add(moment.tick);
        }
    }

    fn perform(&mut self, work: &Work, moment: &Moment) -> Outcome {
        match *work {
            Work::Marker => Ok(()),
            Work::Set { to, len, value } => self.memory.set(to, len, value, moment),
            Work::Copy { to, from, len } => {
                if to.abs_diff(from) < len as u64 {
                    return Err("a copy overlaps itself".into());
                }
                let mut bytes = vec![0; len];
                self.memory.read(from, &mut bytes, moment)?;
                self.memory.write(to, &bytes, moment)
            }
            Work::Store { to, ref bytes } => self.memory.write(to, bytes, moment),
            Work::Fetch { from, len } => {
                self.fetched = vec![0; len];
                self.memory.read(from, &mut self.fetched, moment)
            }
            Work::Free(address) => self.memory.free(address, Kind::Plain, &moment.after),
            Work::Product(ref product) => product.run(&mut self.memory, moment),
            Work::Kernel(ref launch) => {
                self.kernels += 1;
                launch.run(&mut self.memory, moment)
            }
        }
    }
}
