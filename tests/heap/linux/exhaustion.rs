//! Running out of memory gives null, and the program goes on.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use tensorheap::stats;

use super::isolation::{isolated, isolated_with};
use super::process::{figure, peak_resident, status};
use super::{blocks, drop_every_other, set};
use crate::block::{Block, layout};
use crate::{KIB, MIB};

pub fn limit_addresses(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    // SAFETY: the limit is readable.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

/// Adds blocks until one is refused, and says how many bytes that made.
fn exhaust(held: &mut Vec<Block>, size: usize) -> usize {
    let before = held.len();
    while let Some(block) = Block::try_new(layout(size, 1)) {
        assert!(held.len() < held.capacity());
        held.push(block);
    }
    (held.len() - before) * size
}

/// Every tier can use nearly all of `room`, whichever had it last.
fn exhaust_each_tier(room: usize) {
    let mut held = Vec::with_capacity(room / (2 * KIB));
    for size in [4 * MIB, 2 * KIB, 300 * KIB, 100 * KIB] {
        let bytes = exhaust(&mut held, size);
        let grew = held[0].resize(room / 2);
        held.clear();
        assert!(!grew && (room * 3 / 4..=room).contains(&bytes), "{bytes} of {room} in blocks of {size}");
    }
    drop(Block::new(room * 3 / 4));
}

/// Keeps glibc from reserving 128 MiB for the test's thread.
const ONE_ARENA: &[(&str, &str)] = &[("MALLOC_ARENA_MAX", "1")];

#[test]
fn address_limit_lets_a_program_start_run_out_and_go_on() {
    const CAPPED: &str = "HEAP_TEST_CAPPED";
    isolated_with(ONE_ARENA, "", || {
        if std::env::var_os(CAPPED).is_none() {
            use std::os::unix::process::CommandExt;
            limit_addresses(160 * MIB);
            let mut again = std::process::Command::new(std::env::current_exe().unwrap());
            panic!("{}", again.args(std::env::args_os().skip(1)).env(CAPPED, "1").exec());
        }
        exhaust_each_tier(160 * MIB - status("VmSize:") + stats().mapped_bytes);
    });
}

#[test]
fn address_limit_drops_scattered_caches_before_null() {
    isolated_with(ONE_ARENA, "", || {
        let mut held = Vec::with_capacity(100);
        limit_addresses(status("VmSize:") + 128 * MIB);
        exhaust(&mut held, 12 * MIB);
        drop_every_other(&mut held);
        let _longer_than_any_gap = Block::new(30 * MIB);
        assert!(Block::try_new(layout(100 * MIB, 1)).is_none());
        assert!(stats().cached_bytes < 3 * MIB, "{:?}", stats());
    });
}

#[test]
fn the_hard_limit_gives_null_and_bounds_what_is_resident() {
    isolated_with(&[("TENSORHEAP_LIMIT", "48MiB")], "", || {
        exhaust_each_tier(48 * MIB);
        assert!(stats().peak_bytes <= 48 * MIB, "{:?}", stats());
        assert!(peak_resident() < 56 * MIB, "{}", peak_resident());
    });
}

#[test]
fn the_hard_limit_can_be_put_below_what_is_live_and_lifted() {
    isolated(|| {
        let mut held = blocks(4, 4 * MIB);
        set(|settings| settings.limit_bytes = Some(10 * MIB));
        let (refused, shrank) = (Block::try_new(layout(MIB, 1)).is_none(), held[0].resize(MIB));
        held.truncate(1);
        assert!(refused && shrank && held[0].resize(4 * MIB) && !held[0].resize(11 * MIB));
        set(|settings| settings.limit_bytes = None);
        assert!(held[0].resize(11 * MIB));
    });
}

#[test]
fn absurd_sizes_beyond_the_machine_give_null_at_once_and_keep_the_cache() {
    isolated(|| {
        if figure("/proc/sys/vm/overcommit_memory", "") == 1 {
            return println!("skipped: this kernel is set to grant everything");
        }
        set(|settings| settings.background_thread = false);
        let machine = figure("/proc/meminfo", "MemTotal:") + figure("/proc/meminfo", "SwapTotal:");
        let mut block = Block::new(5 * MIB);
        drop(Block::new(8 * MIB));
        let before = stats();
        for size in [2 * machine, 1 << 45, 1 << 47] {
            assert!(Vec::<u8>::new().try_reserve_exact(size).is_err() && !block.resize(size));
        }
        assert_eq!(stats(), before);
    });
}

#[test]
fn the_hard_limit_is_exact_under_threads() {
    const THREADS: usize = 16;
    const BLOCK: usize = 300 * KIB;
    isolated(|| {
        let (weights, step) = (Vec::<u8>::with_capacity(16 * MIB), Barrier::new(THREADS + 1));
        let refusals = AtomicUsize::new(0);
        let work = || {
            step.wait();
            step.wait();
            for round in 0..200 {
                let mut block = Vec::<u8>::new();
                refusals.fetch_add(block.try_reserve_exact(BLOCK).is_err().into(), Relaxed);
                thread::yield_now();
                drop(block);
                if round % 2 == 0 {
                    tensorheap::trim();
                }
            }
            step.wait();
            step.wait();
        };
        thread::scope(|scope| {
            (0..THREADS).for_each(|_| _ = scope.spawn(work));
            step.wait();
            let limit = stats().peak_bytes + THREADS * (BLOCK + 4 * KIB);
            set(|settings| settings.limit_bytes = Some(limit));
            step.wait();
            step.wait();
            let peak = stats().peak_bytes;
            set(|settings| settings.limit_bytes = None);
            step.wait();
            assert!(refusals.load(Relaxed) == 0 && peak <= limit, "{refusals:?}, and {peak} of {limit}");
        });
        black_box(weights);
    });
}
