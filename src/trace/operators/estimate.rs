//! The bytes that an operator trace keeps live, device by device.

use std::cmp::Reverse;
use std::{fmt, iter};

use super::inspect::{Operator, TensorInfo};
use super::{OpTrace, Storage, device_name};
use crate::trace::allocations::{AllocTrace, Rows};
use crate::trace::plot::{LARGEST, Peak, Plot};
use crate::trace::text::Quoted;
use crate::{Error, Result};

/// The memory that a trace needs on one device. It is read after each operator's outputs exist.
///
/// ```
/// use tensorheap::trace::TraceBuilder;
///
/// let mut step = TraceBuilder::new();
/// let x = step.argument("x", &[32, 32], "f32");
/// let flipped = step.transpose(x, 0, 1);
/// let copy = step.contiguous(flipped);
/// step.del(&[copy]);
/// let trace = step.finish()?;
///
/// let estimate = trace.estimate();
/// assert_eq!((estimate.peak_bytes(), estimate.final_bytes()), (8192, 4096));
/// assert_eq!(estimate.peak_operator().unwrap().name(), "contiguous");
/// assert_eq!(estimate.live_at_peak().len(), 2);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Estimate<'a> {
    pub(super) trace: &'a OpTrace,
    pub(super) device: u16,
    /// The index of the first operator that reaches the peak.
    peak_at: Option<u32>,
    peak_bytes: u64,
    final_bytes: u64,
}

/// What one operator does to a device's memory.
///
/// ```
/// use tensorheap::trace::TraceBuilder;
///
/// let mut step = TraceBuilder::new();
/// let x = step.argument("x", &[100], "u8");
/// let y = step.op("halve", &[x], &[50]);
/// step.del(&[y]);
/// let trace = step.finish()?;
///
/// let changes: Vec<_> = trace.estimate().changes().map(|c| (c.operator.name(), c.change_bytes)).collect();
/// assert_eq!(changes, [("argument", 100), ("halve", 50), ("del", -50)]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    /// The operator.
    pub operator: Operator<'a>,
    /// The bytes that it adds, or below zero, frees.
    pub change_bytes: i64,
    /// The bytes live after it.
    pub live_bytes: u64,
}

/// The start or the end of a storage's life.
#[derive(Clone, Copy)]
struct Turn<'a> {
    /// The index of the operator.
    at: u32,
    storage: &'a Storage,
    made: bool,
}

impl Turn<'_> {
    fn change_bytes(self) -> i64 {
        if self.made { self.storage.bytes as i64 } else { -(self.storage.bytes as i64) }
    }
}

impl OpTrace {
    /// The estimate for the device with the highest peak. See [`Estimate`].
    #[doc(alias = "get_alloc_memory")]
    pub fn estimate(&self) -> Estimate<'_> {
        let busiest = self.estimates().into_iter().min_by_key(|estimate| Reverse(estimate.peak_bytes));
        busiest.unwrap_or(Estimate::empty(self, 0))
    }

    /// An estimate for each device, in order of first appearance.
    ///
    /// ```
    /// let mut step = tensorheap::trace::TraceBuilder::new();
    /// let x = step.argument("x", &[1000], "u8");
    /// let on_gpu = step.to(x, "cuda:0");
    /// step.elementwise("neg", &[on_gpu]);
    /// let trace = step.finish()?;
    ///
    /// let peaks: Vec<_> = trace.estimates().iter().map(|e| (e.device(), e.peak_bytes())).collect();
    /// assert_eq!(peaks, [("cpu", 1000), ("cuda:0", 2000)]);
    /// assert_eq!(trace.estimate().device(), "cuda:0");
    /// assert_eq!(trace.estimate_on("cpu")?.peak_bytes(), 1000);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn estimates(&self) -> Vec<Estimate<'_>> {
        let mut estimates: Vec<_> =
            (0..self.devices.len() as u16).map(|n| Estimate::empty(self, n)).collect();
        for turn in self.turns() {
            let estimate = &mut estimates[usize::from(turn.storage.device)];
            estimate.final_bytes = estimate.final_bytes.wrapping_add_signed(turn.change_bytes());
            if estimate.final_bytes > estimate.peak_bytes {
                (estimate.peak_bytes, estimate.peak_at) = (estimate.final_bytes, Some(turn.at));
            }
        }
        estimates
    }

    /// The estimate for one device. It is an error if the trace has nothing there.
    pub fn estimate_on(&self, device: &str) -> Result<Estimate<'_>> {
        let estimates = self.estimates();
        self.devices.find(&device_name(device)).map(|number| estimates[number as usize]).ok_or_else(|| {
            let known: Vec<_> = estimates.iter().map(|known| Quoted(known.device()).to_string()).collect();
            let (device, known) = (Quoted(device), known.join(", "));
            Error::InvalidArgument(format!("the trace has no tensor on {device}; its devices are {known}"))
        })
    }

    /// Every making and freeing of a storage, in order.
    fn turns(&self) -> impl Iterator<Item = Turn<'_>> {
        let mut made = self.storages.iter().peekable();
        let mut freed = self.freed.iter().map(|&storage| &self.storages[storage as usize]).peekable();
        iter::from_fn(move || {
            let next_free = freed.peek().map_or(u32::MAX, |storage| storage.freed_by);
            match made.next_if(|storage| storage.made_by < next_free) {
                Some(storage) => Some(Turn { at: storage.made_by, storage, made: true }),
                None => freed.next().map(|storage| Turn { at: storage.freed_by, storage, made: false }),
            }
        })
    }
}

impl<'a> Estimate<'a> {
    fn empty(trace: &'a OpTrace, device: u16) -> Self {
        Self { trace, device, peak_at: None, peak_bytes: 0, final_bytes: 0 }
    }

    /// The device that this estimate is for.
    pub fn device(&self) -> &'a str {
        if self.trace.storages.is_empty() { "cpu" } else { self.trace.devices.get(self.device.into()) }
    }

    /// The most bytes that are live at once.
    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// The bytes live after the last operator.
    pub fn final_bytes(&self) -> u64 {
        self.final_bytes
    }

    /// The first operator after which the peak is live, unless nothing ever is.
    pub fn peak_operator(&self) -> Option<Operator<'a>> {
        self.peak_at.map(|index| self.trace.operator(index as usize))
    }

    /// The storages that make up the peak, largest first, each as the tensor that it was made for.
    pub fn live_at_peak(&self) -> Vec<TensorInfo<'a>> {
        let Some(peak) = self.peak_at else { return Vec::new() };
        let made = self.trace.storages.iter().take_while(|storage| storage.made_by <= peak);
        let mut live: Vec<_> = made
            .filter(|storage| storage.device == self.device && storage.freed_by > peak)
            .map(|storage| (Reverse(storage.bytes), storage.owner))
            .collect();
        live.sort_unstable();
        live.into_iter().map(|(_, owner)| self.trace.tensor_info(owner)).collect()
    }

    /// The signed change of every operator, in order. See [`Change`].
    pub fn changes(&self) -> impl ExactSizeIterator<Item = Change<'a>> + use<'a> {
        let mut turns = self.turns().peekable();
        let mut live_bytes = 0u64;
        self.trace.operators().enumerate().map(move |(index, operator)| {
            let own = iter::from_fn(|| turns.next_if(|turn| turn.at as usize == index));
            let change_bytes = own.map(Turn::change_bytes).sum();
            live_bytes = live_bytes.wrapping_add_signed(change_bytes);
            Change { operator, change_bytes, live_bytes }
        })
    }

    /// The peak of our device caching allocator, run over these
    /// lifetimes on one stream. It is an error if that is more than the simulated device has.
    ///
    /// ```
    /// let mut step = tensorheap::trace::TraceBuilder::new();
    /// step.argument("x", &[3 << 20], "u8");
    /// assert_eq!(step.finish()?.estimate().reserved_bytes()?, 4 << 20);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn reserved_bytes(&self) -> Result<u64> {
        self.reserved_bytes_with(|_, _| ())
    }

    /// Like [`reserved_bytes`](Self::reserved_bytes), and tells `observe` the index of the operator and the
    /// bytes reserved after each allocation and free.
    pub(crate) fn reserved_bytes_with(&self, mut observe: impl FnMut(usize, u64)) -> Result<u64> {
        let mut operators = self.turns().map(|turn| turn.at as usize);
        let simulation = self.allocations()?.simulate_with(&Default::default(), |reserved| {
            observe(operators.next().unwrap_or_default(), reserved);
        })?;
        Ok(simulation.peak_reserved_bytes)
    }

    /// A picture of the live bytes after each operator. See [`Plot`].
    pub fn plot(&self, title: &str) -> Plot {
        let peak = self.peak_at.map(|at| {
            let operator = self.trace.operator(at as usize);
            let largest = self.live_at_peak().into_iter().take(LARGEST).map(|tensor| {
                let (dtype, shape, maker) = (tensor.dtype(), tensor.shape(), tensor.made_by().name());
                (tensor.name().into(), format!("{dtype}{shape:?} from {maker}"), tensor.bytes())
            });
            let place = format!("line {}, {}", operator.line(), operator.name());
            Peak { at: at as usize, bytes: self.peak_bytes(), place, largest: largest.collect() }
        });
        let live = self.changes().map(|change| change.live_bytes).enumerate();
        Plot::new(title, "operators", self.trace.len(), &[], peak).curve("live", live)
    }

    /// The storages' lives, for replay. Each event is on its operator's line.
    pub(crate) fn allocations(&self) -> Result<AllocTrace> {
        let (mut rows, mut blocks) = (Rows::default(), 0);
        let mut ids = vec![0u32; self.trace.tensors.len()];
        for Turn { at, storage, made } in self.turns() {
            let (line, id) = (self.trace.ops[at as usize].line, &mut ids[storage.owner as usize]);
            let added = if made {
                (*id, blocks) = (blocks, blocks + 1);
                rows.alloc(line, (*id).into(), storage.bytes, 0)
            } else {
                rows.free(line, (*id).into(), None, None)
            };
            added.map_err(|cause| Error::format(Some(line.into()), cause))?;
        }
        Ok(rows.finish())
    }

    fn turns(&self) -> impl Iterator<Item = Turn<'a>> + use<'a> {
        let device = self.device;
        self.trace.turns().filter(move |turn| turn.storage.device == device)
    }
}

impl fmt::Debug for Estimate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Estimate")
            .field("device", &self.device())
            .field("peak_bytes", &self.peak_bytes)
            .field("final_bytes", &self.final_bytes)
            .field("peak_operator", &self.peak_operator())
            .finish()
    }
}
