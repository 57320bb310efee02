//! Tests on a private heap over the mock kernel. Those that need a real process are in `tests/heap/`.

use std::alloc::Layout;
use std::sync::Mutex;
use std::time::Duration;

use super::Contents;
use super::model::{self, Block, Model};
use super::pages::State;
use crate::heap::{Settings, Stats};
use crate::os::{Addr, Extent, FRAME, Linux, Os};

const MIB: usize = 1 << 20;

fn bytes(size: usize) -> Layout {
    Layout::from_size_align(size, 1).unwrap()
}

impl Model {
    fn take(&mut self, size: usize) -> Addr {
        self.allocate(0, bytes(size), Contents::Any, 7).unwrap()
    }

    fn give(&mut self, addr: Addr) {
        self.free(0, self.blocks.iter().position(|block| block.addr == addr).unwrap());
    }

    fn stats(&self) -> Stats {
        self.heap.stats(self.caches[0])
    }

    fn resident(&self) -> usize {
        self.stats().live_bytes + self.stats().cached_bytes
    }

    /// Frees without reading it first, which would touch all of it.
    fn give_unread(&mut self) {
        self.blocks.last_mut().unwrap().filled = 0;
        self.free(0, self.blocks.len() - 1);
    }

    /// A burst of work, and how much is still cached after a pause.
    fn burst(&mut self, size: usize, pause_seconds: u64) -> usize {
        self.take(size);
        self.give_unread();
        self.idle(Duration::from_secs(pause_seconds));
        self.stats().cached_bytes
    }

    fn set(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.heap.pages.settings();
        change(&mut settings);
        self.heap.pages.configure(settings);
    }

    /// Frees every other one of eight blocks of 8 MiB.
    fn checkerboard(&mut self) {
        let blocks: Vec<_> = (0..8).map(|_| self.take(8 * MIB)).collect();
        blocks.into_iter().step_by(2).for_each(|block| self.give(block));
    }
}

#[test]
fn random_operations_agree_with_the_model_on_every_page_size() {
    for seed in 0..24 {
        let mut input = vec![0; 1 + 4 * 700];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        input[0] = input[0] & !3 | (seed % 4) as u8;
        println!("seed {seed}");
        model::run(&input);
    }
}

#[test]
fn any_system_call_may_fail_without_loss() {
    for call in 0..40 {
        for faults in [1, 3] {
            let mut model = Model::new(4096);
            model.heap.pages.os.kernel().faults = faults << call;
            for size in [100, 6 * MIB, MIB, 6 * MIB, MIB] {
                model.allocate(0, bytes(size), Contents::Any, 3);
            }
            model.free(0, 1);
            model.allocate(0, bytes(9 * MIB), Contents::Zeros, 5);
            for index in 0..model.blocks.len() {
                let size = 2 * model.blocks[index].layout.size();
                model.blocks[index].resize(&model.heap, model.caches[0], bytes(size));
            }
            model.heap.trim(model.caches[0]);
            model.check();
            model.heap.pages.os.kernel().faults = 0;
            model.allocate(0, bytes(3 * MIB), Contents::Zeros, 9).unwrap();
            model.free_all();
            model.check();
        }
    }
}

#[test]
fn threads_that_swap_blocks_leave_a_true_heap() {
    let mut model = Model::new(4096);
    model.set(|settings| settings.delay = Duration::from_millis(4));
    let (heap, shelf) = (&*model.heap, Mutex::new(Vec::<Block>::new()));
    let work = |seed| {
        let (cache, mut rng) = (heap.small().join(), fastrand::Rng::with_seed(seed));
        for _ in 0..6000 {
            let most = [64, 64, 1024, 1024, 300 << 10, 1024, 64, 6 * MIB]
                [rng.usize(..7) + usize::from(rng.u8(..) < 24)];
            let layout = bytes(rng.usize(1..most));
            let mut block = Block::new(heap.allocate(cache, layout, Contents::Zeros).unwrap(), layout);
            block.verify();
            block.write(rng.u8(..));
            match rng.u8(..) {
                0..32 => assert!(block.resize(heap, cache, bytes(2 * layout.size()))),
                32 => heap.trim(cache),
                33..40 => {
                    heap.do_chores();
                    heap.pages.os.sleep(Duration::from_millis(3));
                }
                40 => heap.pages.crowd(),
                _ => {}
            }
            let mut shelf = shelf.lock().unwrap();
            shelf.push(block);
            if shelf.len() > 500 {
                let block = shelf.swap_remove(rng.usize(..500));
                drop(shelf);
                block.free(heap, cache);
            }
        }
        // SAFETY: the thread ends here.
        unsafe { heap.small().leave(cache.unwrap()) };
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
    model.blocks = shelf.into_inner().unwrap();
    model.check();
    model.free_all();
    assert_eq!(model.stats().live_bytes, 0);
}

#[test]
fn idle_frames_are_moved_before_new_ones_are_faulted() {
    let mut model = Model::new(4096);
    model.checkerboard();
    let before = model.resident();
    model.take(20 * MIB);
    assert!(model.resident() <= before + 2 * FRAME);
    assert!(model.heap.pages.os.kernel().moved_bytes >= 10 * MIB);
    model.check();
}

#[test]
fn recently_written_pages_go_before_a_tighter_fit() {
    let mut model = Model::new(4096);
    let [old, _, _, recent, _] = [4, 1, 64, 6, 1].map(|size| model.take(size * MIB));
    model.give(recent);
    model.give(old);
    assert_eq!(model.take(4 * MIB), recent);
}

#[test]
fn a_growing_block_is_extended_or_remapped() {
    let mut model = Model::new(4096);
    let first = model.take(16 * MIB);
    assert!(model.blocks[0].resize(&model.heap, model.caches[0], bytes(40 * MIB)));
    assert_eq!(model.blocks[0].addr, first);
    model.take(4 * MIB);
    assert!(model.blocks[0].resize(&model.heap, model.caches[0], bytes(60 * MIB)));
    assert!(model.heap.pages.os.kernel().moved_bytes >= 36 * MIB && model.resident() <= 70 * MIB);
    model.check();
}

#[test]
fn remapping_over_and_over_piles_up_no_free_pages() {
    let mut model = Model::new(4096);
    model.heap.pages.os.kernel().memory = 1 << 40;
    model.burst(60 * MIB, 0);
    for _ in 0..100 {
        // It starts in the middle of a frame, and cannot grow in place.
        [3, 6, 3].into_iter().for_each(|size| _ = model.take(size * MIB));
        assert!(model.blocks[1].resize(&model.heap, model.caches[0], bytes(10 * MIB)));
        model.free_all();
    }
    assert!(model.resident() <= 72 * MIB, "{:?}", model.stats());
}

#[test]
fn a_block_that_grows_into_a_new_reservation_leaves_no_frame_unaudited() {
    let mut model = Model::new(4096);
    let [_, _, _, idle, _] = [300 << 10, 9 * MIB, MIB, 12 * MIB, MIB].map(|size| model.take(size));
    model.give(idle);
    assert!(model.blocks[1].resize(&model.heap, model.caches[0], bytes(40 * MIB)));
    model.check();
}

#[test]
fn fresh_zeroed_memory_is_not_touched() {
    let mut model = Model::new(4096);
    let block = model.allocate(0, bytes(32 * MIB), Contents::Zeros, 0).unwrap();
    assert!(!model.heap.pages.is_resident(Extent::new(block.align_up(FRAME) + 16 * MIB, FRAME)));
}

#[test]
fn a_freed_table_is_not_made_resident_by_the_next_even_if_the_kernel_will_not_say_what_is() {
    for is_secretive in [false, true] {
        let mut model = Model::new(4096);
        model.heap.pages.os.kernel().is_secretive = is_secretive;
        model.heap.pages.os.kernel().huge_frames = false;
        let tables = [(); 3].map(|()| {
            let table = model.allocate(0, bytes(64 * MIB), Contents::Zeros, 0).unwrap();
            model.give_unread();
            table
        });
        let mut states = [0; 64 * MIB / 4096];
        let states = Linux.residency(Extent::new(tables[2].align_down(4096), 64 * MIB), &mut states).unwrap();
        assert!(states.iter().filter(|&state| state & 1 != 0).count() < states.len() / 16);
    }
}

#[test]
fn only_a_big_heap_asks_for_huge_pages_and_only_if_it_may() {
    for (size, setting, kernel, expected) in
        [(4, true, true, false), (16, false, true, false), (16, true, false, false), (16, true, true, true)]
    {
        let mut model = Model::new(4096);
        model.set(|settings| settings.huge_pages = setting);
        model.heap.pages.os.kernel().huge_frames = kernel;
        model.take(size * MIB);
        assert_eq!(model.heap.pages.os.kernel().huge_bytes > 0, expected);
    }
}

#[test]
fn a_first_table_could_waste_little_even_if_no_audit_came() {
    let mut model = Model::new(4096);
    model.allocate(0, bytes(1000 * MIB), Contents::Zeros, 0).unwrap();
    assert!((20 * MIB..=32 * MIB).contains(&model.heap.pages.os.kernel().huge_bytes));
}

#[test]
fn idle_memory_goes_back_after_the_delay_and_the_thread_ends() {
    let mut model = Model::new(4096);
    model.checkerboard();
    model.free_all();
    assert_eq!(model.heap.pages.os.kernel().threads_started, 1);
    model.idle(Duration::from_millis(999));
    assert!(model.stats().cached_bytes >= 64 * MIB);
    model.idle(Duration::from_millis(1));
    assert!(model.stats().cached_bytes <= FRAME);
    model.idle(Duration::from_secs(2));
    assert!(!model.heap.pages.bell.is_attended());
}

#[test]
fn memory_that_is_used_again_within_the_delay_stays() {
    let mut model = Model::new(4096);
    for _ in 0..4 {
        model.take(32 * MIB);
        model.free_all();
        model.idle(Duration::from_millis(750));
        assert!(model.stats().cached_bytes >= 32 * MIB);
    }
}

#[test]
fn memory_that_the_program_comes_back_for_stays_for_a_while() {
    let mut model = Model::new(4096);
    let cached = [3, 10, 2, 14, 20, 20].map(|pause| model.burst(40 * MIB, pause) >= 40 * MIB);
    assert_eq!(cached, [false, true, true, true, false, false]);
    assert_eq!(model.idle(Duration::from_secs(100)), 0);
}

#[test]
fn much_memory_stays_only_for_a_rhythm_and_not_for_long() {
    let mut model = Model::new(4096);
    model.heap.pages.os.kernel().memory = 1 << 40;
    let cached = [3, 3, 3, 3, 9, 30].map(|pause| model.burst(120 * MIB, pause) / MIB / 40);
    assert_eq!(cached, [0, 1, 3, 3, 1, 0]);
}

#[test]
fn what_long_steps_come_back_for_stays_only_while_they_go_on() {
    let mut model = Model::new(4096);
    let cached = [(); 3].map(|()| {
        model.burst(48 * MIB, 0);
        for _ in 0..20 {
            model.burst(8 * MIB, 0);
            model.idle(Duration::from_millis(100));
        }
        model.stats().cached_bytes >= 44 * MIB
    });
    assert_eq!(cached, [false, true, true]);
    model.idle(Duration::from_secs(2));
    assert!(model.stats().cached_bytes <= FRAME);
}

#[test]
fn a_delay_that_was_chosen_is_kept_to() {
    let mut model = Model::new(4096);
    model.set(|settings| settings.delay = Duration::from_millis(500));
    assert!((0..4).all(|_| model.burst(40 * MIB, 2) <= FRAME));
}

#[test]
fn a_cache_that_matters_to_the_container_is_lent_to_the_kernel() {
    let mut model = Model::new(4096);
    model.burst(60 * MIB, 0);
    assert_eq!(model.heap.pages.os.kernel().lent_bytes, 0);
    (0..600).for_each(|_| _ = model.take(300 << 10));
    model.free_all();
    let unlent = model.stats().cached_bytes - model.heap.pages.os.kernel().lent_bytes;
    assert!(unlent <= 70 * MIB, "{unlent}");
}

#[test]
fn gaps_that_cannot_move_go_back_before_the_heap_grows() {
    for (gap, can_move) in [(200 << 10, true), (5 * MIB, false)] {
        let mut model = Model::new(4096);
        model.heap.pages.os.kernel().can_move = can_move;
        let blocks: Vec<_> = (0..100 * MIB / gap).map(|_| model.take(gap)).collect();
        blocks.iter().step_by(2).for_each(|&block| model.give(block));
        blocks.iter().step_by(2).for_each(|_| _ = model.take(gap + gap / 4));
        assert!(model.stats().cached_bytes <= 14 * MIB, "{:?}", model.stats());
        model.check();
    }
}

#[test]
fn scratch_is_reused_without_the_page_heap_and_long_lived_blocks_get_little_surplus() {
    let mut model = Model::new(4096);
    let scratch = model.take(MIB);
    model.give(scratch);
    assert!(model.heap.pages.stats().live_bytes >= MIB && model.take(600 << 10) == scratch);
    for _ in 0..50 {
        let scratch = model.take(MIB);
        model.give(scratch);
        model.take(600 << 10);
    }
    assert!(model.stats().live_bytes <= 51 * (610 << 10) + 3 * MIB, "{:?}", model.stats());
}

#[test]
fn the_exchange_serves_a_crowd_and_is_emptied_when_it_has_gone() {
    let mut model = Model::new(4096);
    let [freed, _] = [4 * MIB, 20 * MIB].map(|size| model.take(size));
    model.heap.pages.crowd();
    model.give(freed);
    assert_eq!(model.take(4 * MIB - (200 << 10)), freed);
    assert!(model.stats().live_bytes >= 24 * MIB, "it is handed out whole");
    model.free_all();
    model.check();
    model.idle(Duration::from_secs(3));
    assert!(model.resident() <= FRAME && !model.heap.pages.is_crowded());
}

#[test]
fn without_a_thread_later_frees_give_memory_back() {
    let mut model = Model::new(4096);
    model.set(|settings| settings.background_thread = false);
    model.take(64 * MIB);
    model.free_all();
    model.heap.pages.os.sleep(Duration::from_secs(2));
    model.take(MIB);
    model.free_all();
    assert!(model.stats().cached_bytes <= 4 * MIB);
    assert_eq!(model.heap.pages.os.kernel().threads_started, 0);
}

#[test]
fn if_the_thread_is_missing_memory_goes_back_at_once() {
    let mut model = Model::new(4096);
    model.take(64 * MIB);
    model.heap.pages.bell.abandon();
    model.free_all();
    assert!(model.stats().cached_bytes <= 2 * FRAME);
}

#[test]
fn the_cache_stays_under_its_cap_which_is_half_the_container_by_default() {
    let mut model = Model::new(4096);
    model.allocate(0, bytes(800 * MIB), Contents::Zeros, 0).unwrap();
    model.give_unread();
    assert!((500 * MIB..=512 * MIB).contains(&model.stats().cached_bytes));
    model.set(|settings| settings.cache_cap_bytes = Some(MIB));
    assert!(model.stats().cached_bytes <= MIB);
}

#[test]
fn the_hard_limit_bounds_live_and_cached_together() {
    let mut model = Model::new(4096);
    model.set(|settings| settings.limit_bytes = Some(70 * MIB));
    model.heap.pages.os.kernel().can_move = false;
    model.checkerboard();
    model.take(30 * MIB);
    assert!(model.resident() <= 70 * MIB);
    assert_eq!(model.allocate(0, bytes(10 * MIB), Contents::Any, 1), None);
    model.take(4 * MIB);
    model.check();
}

#[test]
fn scattered_free_addresses_are_given_up_before_null() {
    let mut model = Model::new(4096);
    model.heap.pages.os.kernel().address_limit = Some(90 * MIB);
    model.checkerboard();
    model.take(30 * MIB);
    model.check();
}

#[test]
fn free_memory_in_warm_and_cold_slivers_is_joined_before_null() {
    let mut model = Model::new(4096);
    model.heap.pages.os.kernel().address_limit = Some(90 * MIB);
    let blocks: Vec<_> = (0..64).map(|_| model.take(MIB)).collect();
    blocks.into_iter().step_by(2).for_each(|block| model.give(block));
    model.heap.trim(model.caches[0]);
    model.free_all();
    model.take(60 * MIB);
    model.check();
}

#[test]
fn no_overrun_in_a_slab_can_change_what_is_handed_out() {
    let mut model = Model::new(4096);
    let mut slabs = Vec::new();
    for size in [32, 256, 2048, 16 << 10].repeat(4) {
        slabs.extend((0..300).map(|_| model.take(size)).collect::<Vec<_>>());
        model.free_all();
    }
    for slab in slabs.into_iter().filter_map(|block| model.heap.pages.map.get(block)) {
        if slab.state() == State::Slab {
            // SAFETY: it is mapped, and holds no live block.
            unsafe { slab.extent().start.as_ptr::<u8>().write_bytes(0x41, slab.len()) };
        }
    }
    [32, 256, 2048, 16 << 10].repeat(300).into_iter().for_each(|size| _ = model.take(size));
    model.check();
}

#[test]
fn a_thread_that_only_frees_keeps_little() {
    let mut model = Model::new(4096);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        model.take(1 << rng.u32(3..14));
    }
    rng.shuffle(&mut model.blocks);
    model.free_all();
    let mut held = 0;
    model.heap.small().for_each_cached(model.caches[0].unwrap(), |block| held += block.len());
    assert!(held < 256 << 10);
    model.check();
}
