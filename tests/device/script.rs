//! Reads bytes as a program of allocations, streams, graphs and faults, and runs it on the strict
//! driver. The fuzzer uses it too.

use std::collections::BTreeMap;
use std::ops::Range;

use tensorheap::Error;
use tensorheap::device::{Access, Block, CachingAllocator, CaptureScope, GraphMemory, StreamHandle};

use super::strict::{PAGE, STREAMS, Strict, overlap};

/// Streams alive at once.
const LANES: usize = 4;
/// Bounds the time that one program takes.
const MAX_BLOCKS: usize = 48;

struct Lane {
    stream: StreamHandle<Strict>,
    number: usize,
    /// The number of the capture that it is in.
    capture: Option<usize>,
}

struct Capture {
    scope: CaptureScope<Strict>,
    uses: Vec<Use>,
    is_forked: bool,
}

/// A block as the device sees it.
#[derive(Clone)]
struct Extent {
    number: u64,
    addresses: Range<u64>,
    memory: Vec<Range<u64>>,
}

type Use = (Extent, Access);

struct Machine {
    driver: Strict,
    allocator: CachingAllocator<Strict>,
    lanes: Vec<Lane>,
    streams_made: usize,
    captures_made: usize,
    blocks_made: u64,
    /// The open ones, by number.
    captures: BTreeMap<usize, Capture>,
    /// By block, the capture that made it, unless it lives to see a fork or a use on another stream.
    private: BTreeMap<u64, usize>,
    blocks: Vec<(Block<Strict>, Extent)>,
    graphs: Vec<(GraphMemory<Strict>, Vec<Use>)>,
}

/// Runs a program in which the driver calls numbered in `faults` fail, panics if any promise is
/// broken, and returns the number of calls.
pub fn run(program: &[u8], faults: Range<usize>) -> usize {
    let Some((&setup, program)) = program.split_first() else { return 0 };
    // With small pages, handles are of several even on a small device.
    let page = [None, Some(PAGE), Some(PAGE / 4), Some(PAGE / 32)][usize::from(setup & 3)];
    let driver = Strict::new(page, (32 << (setup >> 2 & 3)) * PAGE);
    driver.device().faults = faults;
    driver.device().faults_are_exhaustion = setup & 16 != 0;
    let allocator = CachingAllocator::new(driver.clone());
    let mut machine = Machine {
        driver,
        allocator,
        lanes: Vec::new(),
        streams_made: 0,
        captures_made: 0,
        blocks_made: 0,
        captures: BTreeMap::new(),
        private: BTreeMap::new(),
        blocks: Vec::new(),
        graphs: Vec::new(),
    };
    for _ in 0..=usize::from(setup >> 5) % LANES {
        machine.add_lane();
    }
    for &[op, a, b] in program.as_chunks().0 {
        machine.step(op, a.into(), b.into());
        machine.check();
    }
    machine.tear_down()
}

impl Machine {
    fn step(&mut self, op: u8, a: usize, b: usize) {
        let lane = usize::from(op >> 6) % self.lanes.len();
        let access = if b & 1 == 0 { Access::Read } else { Access::Write };
        let is_refusing = self.driver.device().refusing.contains(&self.lanes[lane].number);
        match op & 63 {
            42..50 | 54 | 57 | 58 if is_refusing => {}
            63 if is_refusing => _ = self.driver.device().refusing.remove(&self.lanes[lane].number),
            63 if b & 1 == 0 && self.lanes[lane].capture.is_none() => {
                self.driver.device().refusing.insert(self.lanes[lane].number);
            }
            0..6 => self.allocate(lane, a * 4100 + b),
            6..24 => self.allocate(lane, (a % 16) * PAGE + (b % 8) * PAGE / 8),
            24..42 if !self.blocks.is_empty() => drop(self.blocks.swap_remove(a % self.blocks.len())),
            42..50 if !self.blocks.is_empty() => self.use_block(a % self.blocks.len(), lane, access),
            50..54 => self.driver.device().finish(a % self.streams_made.min(STREAMS)),
            54 => self.replace_lane(lane),
            56 if self.lanes[lane].capture.is_none() && b & 1 == 0 => self.fork_capture(lane),
            55 | 56 => self.toggle_capture(lane),
            57 | 58 if !self.graphs.is_empty() => self.launch_graph(a % self.graphs.len(), lane),
            59 if !self.graphs.is_empty() => drop(self.graphs.swap_remove(a % self.graphs.len())),
            60 => drop(self.allocator.empty_cache()),
            61 => drop(self.allocator.set_limit((b & 1 == 0).then_some(a * PAGE))),
            62 => {
                let mut device = self.driver.device();
                if device.faults.end <= device.calls {
                    device.faults = device.calls + a % 32..device.calls + a % 32 + b % 4;
                }
            }
            63 => assert!(!self.allocator.snapshot().to_pickle().is_empty()),
            _ => {}
        }
    }

    fn add_lane(&mut self) {
        let in_use = |number: &usize| self.lanes.iter().any(|lane| lane.number == *number);
        let number = (self.streams_made..).map(|made| made % STREAMS).find(|it| !in_use(it)).unwrap();
        self.streams_made += 1;
        self.driver.device().closed.remove(&number);
        self.lanes.push(Lane { stream: self.allocator.add_stream(number), number, capture: None });
    }

    fn replace_lane(&mut self, lane: usize) {
        let Lane { stream, number, capture } = self.lanes.swap_remove(lane);
        drop(stream);
        self.driver.device().closed.insert(number);
        self.add_lane();
        drop(capture.map(|capture| self.close_capture(capture)));
    }

    fn allocate(&mut self, lane: usize, bytes: usize) {
        if self.blocks.len() == MAX_BLOCKS {
            return;
        }
        let before = self.allocator.stats();
        let calls = self.driver.device().calls;
        let result = self.lanes[lane].stream.allocate(bytes);
        let after = self.allocator.stats();
        assert!(after.reserved_bytes <= before.reserved_bytes.max(after.limit_bytes.unwrap_or(usize::MAX)));
        let block = match result {
            Ok(block) => block,
            Err(error) => {
                assert_eq!(after.allocated_bytes, before.allocated_bytes);
                let device = self.driver.device();
                if device.faults.end <= calls || device.faults.start > device.calls {
                    assert!(matches!(error, Error::OutOfMemory(_)), "{error}");
                    let limit = device.capacity.min(after.limit_bytes.unwrap_or(usize::MAX));
                    // Each live block may strand less than two handles. Segments promise nothing.
                    let stranded = 2 * PAGE.max(device.capacity / 64) * (self.extents().count() + 1);
                    let has_pages = tensorheap::device::Driver::page_bytes(&self.driver).is_some();
                    let may_be_stuck = !has_pages || !device.refusing.is_empty();
                    // What an open capture has dropped is not counted as allocated.
                    let captured = self.captures.values().flat_map(|capture| &capture.uses);
                    let scratch: u64 = captured.map(|(it, _)| it.addresses.end - it.addresses.start).sum();
                    let needed = after.allocated_bytes + scratch as usize + bytes;
                    assert!(may_be_stuck || needed + stranded > limit, "{error}");
                }
                return;
            }
        };
        assert_eq!((block.len(), block.address() % 256), (bytes, 0));
        let addresses = block.address()..block.address() + bytes as u64;
        let memory = self.driver.device().resolve(&addresses);
        self.blocks_made += 1;
        let extent = Extent { number: self.blocks_made, memory, addresses };
        let Lane { number, capture, .. } = self.lanes[lane];
        // What this capture made and dropped may come back in it.
        let is_scratch = |other: &Extent| {
            capture.is_some()
                && self.private.get(&other.number) == capture.as_ref()
                && self.blocks.iter().all(|(_, live)| live.number != other.number)
        };
        let mut taken: Vec<_> =
            self.extents().filter(|it| !is_scratch(it)).flat_map(|it| &it.memory).collect();
        for memory in &extent.memory {
            assert!(!taken.iter().any(|other| overlap(memory, other)), "live bytes were handed out again");
            taken.push(memory);
        }
        if let Some(capture) = capture.filter(|capture| !self.captures[capture].is_forked) {
            self.private.insert(extent.number, capture);
        }
        let is_refusing = self.driver.device().refusing.contains(&number);
        // A block may go to work on its own stream unannounced, or be first used on another.
        if !bytes.is_multiple_of(3) && !is_refusing || self.lanes[lane].capture.is_some() {
            self.queue(lane, extent.clone(), Access::Write);
        }
        self.blocks.push((block, extent));
    }

    fn use_block(&mut self, block: usize, lane: usize, access: Access) {
        let (block, extent) = &self.blocks[block];
        if block.record_use(&self.lanes[lane].stream, access).is_ok() {
            if self.private.get(&extent.number) != self.lanes[lane].capture.as_ref() {
                self.private.remove(&extent.number);
            }
            self.queue(lane, extent.clone(), access);
        }
    }

    fn queue(&mut self, lane: usize, extent: Extent, access: Access) {
        let lane = &self.lanes[lane];
        match lane.capture {
            Some(capture) => self.captures.get_mut(&capture).unwrap().uses.push((extent, access)),
            None => {
                let mut device = self.driver.device();
                assert_eq!(device.resolve(&extent.addresses), extent.memory, "a block's pages changed");
                device.launch(lane.number, extent.addresses, access);
            }
        }
    }

    fn toggle_capture(&mut self, lane: usize) {
        let lane = &mut self.lanes[lane];
        if let Some(capture) = lane.capture {
            let Capture { scope, uses, .. } = self.close_capture(capture);
            self.graphs.push((scope.finish(), uses));
        } else if let Ok(scope) = lane.stream.begin_capture() {
            self.driver.device().closed.insert(lane.number);
            self.captures_made += 1;
            lane.capture = Some(self.captures_made);
            self.captures.insert(self.captures_made, Capture { scope, uses: Vec::new(), is_forked: false });
        }
    }

    /// Makes a lane a branch of the latest capture. Nothing orders branches, so no block that is dropped from
    /// here on may come back in it.
    fn fork_capture(&mut self, lane: usize) {
        let lane = &mut self.lanes[lane];
        if let Some((&number, capture)) = self.captures.iter_mut().next_back()
            && capture.scope.join(&lane.stream).is_ok()
        {
            self.driver.device().closed.insert(lane.number);
            (lane.capture, capture.is_forked) = (Some(number), true);
            let is_live = |block| self.blocks.iter().any(|(_, live)| live.number == block);
            self.private.retain(|&block, &mut maker| maker != number || !is_live(block));
        }
    }

    /// The driver's side of ending a capture, on all its branches.
    fn close_capture(&mut self, capture: usize) -> Capture {
        for lane in self.lanes.iter_mut().filter(|lane| lane.capture == Some(capture)) {
            lane.capture = None;
            self.driver.device().closed.remove(&lane.number);
        }
        self.captures.remove(&capture).unwrap()
    }

    fn launch_graph(&mut self, graph: usize, lane: usize) {
        let (graph, uses) = &self.graphs[graph];
        // Graphs that capture launches of each other would double in size at every step.
        if uses.len() <= MAX_BLOCKS && graph.record_launch(&self.lanes[lane].stream).is_ok() {
            for (extent, access) in uses.clone() {
                self.queue(lane, extent, access);
            }
        }
    }

    /// Everything that must stay intact: the blocks, and what graphs and captures have used.
    fn extents(&self) -> impl Iterator<Item = &Extent> {
        let captures = self.captures.values().map(|capture| &capture.uses);
        let uses = self.graphs.iter().map(|(_, uses)| uses).chain(captures).flatten();
        self.blocks.iter().map(|(_, extent)| extent).chain(uses.map(|(extent, _)| extent))
    }

    fn check(&self) {
        #[cfg(fuzzing)]
        self.allocator.check();
        let stats = self.allocator.stats();
        let device = self.driver.device();
        device.assert_no_breach();
        assert_eq!(
            (stats.reserved_bytes, stats.driver_calls),
            (device.held_bytes, device.memory_calls as u64)
        );
        assert_eq!(stats.driver_calls + stats.event_calls, device.calls as u64);
        assert!(stats.requested_bytes <= stats.allocated_bytes && stats.active_bytes <= stats.reserved_bytes);
    }

    fn tear_down(self) -> usize {
        let Self { driver, allocator, lanes, captures, blocks, graphs, .. } = self;
        driver.device().refusing.clear();
        drop((blocks, lanes, captures, graphs));
        let faults = driver.device().faults.len();
        assert!((0..=faults).any(|_| allocator.empty_cache().is_ok()));
        driver.device().assert_holds_nothing();

        let calls = driver.device().calls;
        driver.device().faults = 0..0;
        driver.device().closed.clear();
        allocator.set_limit(None).unwrap();
        let capacity = driver.device().capacity;
        drop(allocator.add_stream(0).allocate(capacity).expect("the whole device is free again"));
        drop(allocator);
        driver.device().assert_holds_nothing();
        calls
    }
}
