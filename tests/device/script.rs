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
    capture: Option<(CaptureScope<Strict>, Vec<Use>)>,
    /// Which of all captures that is.
    capture_number: usize,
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
    /// By block, the capture that made it, until another stream uses it.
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
        self.lanes.push(Lane {
            stream: self.allocator.add_stream(number),
            number,
            capture: None,
            capture_number: 0,
        });
    }

    fn replace_lane(&mut self, lane: usize) {
        let Lane { stream, number, capture, .. } = self.lanes.swap_remove(lane);
        drop(stream);
        self.driver.device().closed.insert(number);
        self.add_lane();
        drop(capture);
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
                    let captured =
                        self.lanes.iter().filter_map(|lane| lane.capture.as_ref()).flat_map(|it| &it.1);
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
        let Lane { number, ref capture, capture_number, .. } = self.lanes[lane];
        // What this capture made and dropped may come back in it.
        let is_scratch = |other: &Extent| {
            capture.is_some()
                && self.private.get(&other.number) == Some(&capture_number)
                && self.blocks.iter().all(|(_, live)| live.number != other.number)
        };
        let mut taken: Vec<_> =
            self.extents().filter(|it| !is_scratch(it)).flat_map(|it| &it.memory).collect();
        for memory in &extent.memory {
            assert!(!taken.iter().any(|other| overlap(memory, other)), "live bytes were handed out again");
            taken.push(memory);
        }
        if capture.is_some() {
            self.private.insert(extent.number, capture_number);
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
            if self.private.get(&extent.number) != Some(&self.lanes[lane].capture_number) {
                self.private.remove(&extent.number);
            }
            self.queue(lane, extent.clone(), access);
        }
    }

    fn queue(&mut self, lane: usize, extent: Extent, access: Access) {
        let lane = &mut self.lanes[lane];
        match &mut lane.capture {
            Some((_, uses)) => uses.push((extent, access)),
            None => {
                let mut device = self.driver.device();
                assert_eq!(device.resolve(&extent.addresses), extent.memory, "a block's pages changed");
                device.launch(lane.number, extent.addresses, access);
            }
        }
    }

    fn toggle_capture(&mut self, lane: usize) {
        let lane = &mut self.lanes[lane];
        if let Some((capture, uses)) = lane.capture.take() {
            self.driver.device().closed.remove(&lane.number);
            self.graphs.push((capture.finish(), uses));
        } else if let Ok(capture) = lane.stream.begin_capture() {
            self.driver.device().closed.insert(lane.number);
            self.captures_made += 1;
            (lane.capture, lane.capture_number) = (Some((capture, Vec::new())), self.captures_made);
        }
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
        let captures = self.lanes.iter().filter_map(|lane| lane.capture.as_ref().map(|(_, uses)| uses));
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
        let Self { driver, allocator, lanes, blocks, graphs, .. } = self;
        driver.device().refusing.clear();
        drop((blocks, lanes, graphs));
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
