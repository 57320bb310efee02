//! The heap's caches that threads share without a lock: a bin that is being robbed, and the exchange.

use loom::cell::UnsafeCell;
use loom_tests::sync;
use sync::atomic::{AtomicUsize, Ordering, fence};
use sync::{Arc, Mutex};

#[path = "../../src/os/addr.rs"]
#[allow(dead_code)]
mod addr;
#[path = "../../src/heap/native/small/bin.rs"]
#[allow(dead_code)]
mod bin;
#[path = "../../src/heap/native/pages/exchange.rs"]
mod exchange;

mod os {
    pub(crate) use crate::addr::Addr;

    pub const PAGE: usize = 4096;

    /// A barrier is as if every thread had a full fence here.
    pub fn half_fence() {
        crate::fence(crate::Ordering::SeqCst);
    }
}

use bin::{Bin, Miss, Slot};
use exchange::Exchange;
use os::{Addr, PAGE};

/// What is in each block. Loom fails a test in which one changes hands without its writes.
struct Blocks([UnsafeCell<()>; 8]);

impl Blocks {
    fn new() -> Self {
        Self(std::array::from_fn(|_| UnsafeCell::new(())))
    }

    fn write(&self, number: usize) -> usize {
        self.0[number].with_mut(|_| number)
    }
}

struct Cache {
    bin: Bin,
    slots: [Slot; 5],
    is_robbed: Mutex<bool>,
    blocks: Blocks,
}

/// The owner pushes the blocks above zero and pops for each zero, in a bin with room for two that holds block 1.
fn rob_during(moves: &'static [usize]) {
    loom::model(move || {
        let (slots, is_robbed) = (Default::default(), Mutex::new(false));
        let cache = Arc::new(Cache { bin: Bin::default(), slots, is_robbed, blocks: Blocks::new() });
        cache.slots[2].set(Addr(1));
        cache.bin.place(2..3, 2);

        let victim = cache.clone();
        let thief = loom::thread::spawn(move || {
            let mut is_robbed = victim.is_robbed.lock().unwrap();
            let bounds = victim.bin.close();
            fence(Ordering::SeqCst);
            let loot = victim.slots[victim.bin.take_all(bounds)]
                .iter()
                .map(|slot| victim.blocks.write(slot.get().0));
            let loot = Vec::from_iter(loot);
            // They are purged.
            victim.slots.iter().for_each(|slot| slot.set(Addr(0)));
            *is_robbed = true;
            loot
        });

        let (mut owned, mut all) = (Vec::new(), vec![1]);
        for &block in moves {
            // SAFETY: this thread alone is the owner, and it settles each miss.
            let outcome = unsafe {
                if block == 0 {
                    cache.bin.pop(&cache.slots).map(|popped| owned.push(cache.blocks.write(popped.0)))
                } else {
                    all.push(cache.blocks.write(block));
                    cache.bin.push(&cache.slots, Addr(block))
                }
            };
            if let Err(Miss(Addr(missed))) = outcome {
                let is_robbed = cache.is_robbed.lock().unwrap();
                let has_happened = *is_robbed && cache.bin.was_move_seen();
                if has_happened == (block == 0) {
                    owned.push(cache.blocks.write(missed));
                }
                cache.bin.shift(if block == 0 { 1 } else { -1 });
                if *is_robbed {
                    break;
                }
            }
        }
        owned.extend(thief.join().unwrap());
        owned.sort();
        assert_eq!(owned, all, "each block is in exactly one place");
    });
}

#[test]
fn a_robbery_during_pops_loses_and_doubles_no_block() {
    rob_during(&[0, 0]);
}

#[test]
fn a_robbery_during_pushes_loses_and_doubles_no_block() {
    rob_during(&[2, 3]);
}

#[test]
fn a_robbery_during_both_loses_and_doubles_no_block() {
    rob_during(&[2, 0, 3]);
    rob_during(&[0, 2, 0]);
}

#[test]
fn an_exchanged_span_goes_to_one_taker_with_its_writes() {
    const LEN: usize = 32 * PAGE;
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(|| {
        let rows = std::array::from_fn(|_| std::array::from_fn(|_| AtomicUsize::new(0)));
        let shared = Arc::new((Box::new(Exchange::<1> { rows, bytes: AtomicUsize::new(0) }), Blocks::new()));
        let swap = |number| {
            let shared = shared.clone();
            move || {
                assert!(shared.0.put(Addr(shared.1.write(number) * LEN), LEN, 2 * LEN));
                shared.0.take(LEN).map(|start| shared.1.write(start.0 / LEN))
            }
        };
        let other = loom::thread::spawn(swap(1));
        let taken = [swap(2)(), other.join().unwrap()];
        let mut found =
            Vec::from_iter(taken.into_iter().flatten().chain(shared.0.drain().map(|start| start.0 / LEN)));
        found.sort();
        assert_eq!((found, shared.0.bytes.load(Ordering::Relaxed)), (vec![1, 2], 0));
    });
}
