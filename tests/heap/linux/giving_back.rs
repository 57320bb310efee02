//! Idle memory goes back, and the thread that sees to it keeps out of the program's way.

use std::fs;
use std::hint::black_box;
use std::path::PathBuf;
use std::time::Duration;

use super::isolation::{isolated, isolated_with};
use super::process::{figure, resident, status};
use super::{blocks, eventually, set, touched};
use crate::MIB;
use crate::block::Block;

/// Up to 16 MiB are not worth watching, so the last frees of a spike may stay.
const AT_REST: usize = 22 * MIB;

const SHORT_DELAY: &[(&str, &str)] = &[("TENSORHEAP_DELAY_MS", "40")];

/// The harness has two.
fn extra_threads() -> usize {
    status("Threads:") - 2
}

/// The folder in `/proc` of the background thread, once it has named itself.
fn background_thread() -> Option<PathBuf> {
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    tasks.find(|task| fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "tensorheap\n"))
}

fn blocked_signals(task: PathBuf) -> u64 {
    let status = fs::read_to_string(task.join("status")).unwrap();
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap().trim(), 16)
        .unwrap()
}

#[test]
fn idling_after_a_large_spike_gives_it_back_with_no_further_call() {
    isolated(|| {
        let spike = blocks(16, 8 * MIB);
        assert!(resident() > 128 * MIB);
        drop(spike);
        eventually(|| resident() < AT_REST && extra_threads() == 0);
    });
}

#[test]
fn idling_after_a_small_spike_gives_it_back_around_the_survivors() {
    isolated_with(SHORT_DELAY, "", || {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut spike: Vec<_> = (0..100_000).map(|_| Block::new(rng.usize(16..2000))).collect();
        assert!(resident() > 96 * MIB);
        rng.shuffle(&mut spike);
        spike.truncate(50);
        spike.shrink_to_fit();
        eventually(|| resident() < 40 * MIB);
    });
}

#[test]
fn a_busy_program_gives_back_the_spike_that_it_no_longer_needs() {
    isolated_with(SHORT_DELAY, "", || {
        drop(blocks(12, 8 * MIB));
        eventually(|| {
            drop([Block::new(100), Block::new(4 * MIB)]);
            resident() < AT_REST + 4 * MIB
        });
    });
}

#[test]
fn the_background_thread_starts_only_for_a_big_heap_and_again_after_it_has_ended() {
    isolated(|| {
        for _ in 0..2 {
            set(|settings| settings.delay = Duration::MAX);
            drop(Block::new(6 * MIB));
            assert_eq!(extra_threads(), 0);
            drop(Block::new(32 * MIB));
            assert_eq!(extra_threads(), 1);
            set(|settings| settings.delay = Duration::from_millis(20));
            eventually(|| resident() < 8 * MIB && extra_threads() == 0);
        }
    });
}

#[test]
fn an_idle_process_never_wakes_up() {
    isolated(|| {
        let _held = (Block::new(64 * MIB), black_box(vec![0u8; 256 * MIB]));
        drop(Block::new(64 * MIB));
        eventually(|| background_thread().is_some());
        let status = background_thread().unwrap().join("status").into_os_string().into_string().unwrap();
        let wakes = || figure(&status, "voluntary_ctxt_switches:");
        let sleeps_through = |_| {
            let before = wakes();
            std::thread::sleep(Duration::from_secs(2));
            wakes() == before
        };
        assert!((0..10).any(sleeps_through) && resident() < 64 * MIB + AT_REST);
    });
}

#[test]
fn the_background_thread_blocks_all_signals_and_leaves_the_mask_of_its_starter() {
    isolated(|| {
        set(|settings| settings.delay = Duration::MAX);
        let before = blocked_signals("/proc/thread-self".into());
        drop(Block::new(32 * MIB));
        eventually(|| background_thread().is_some());
        let blocked = blocked_signals(background_thread().unwrap());
        for signal in (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
            assert!(
                blocked >> (signal - 1) & 1 == 1 || [libc::SIGKILL, libc::SIGSTOP].contains(&signal),
                "{signal}"
            );
        }
        assert_eq!(blocked_signals("/proc/thread-self".into()), before);
    });
}

#[test]
fn the_background_thread_can_be_forbidden_and_later_frees_do_its_work() {
    isolated_with(&[("TENSORHEAP_BACKGROUND_THREAD", "0"), SHORT_DELAY[0]], "", || {
        drop(blocks(8, 8 * MIB));
        eventually(|| {
            drop(Block::new(MIB));
            assert_eq!(extra_threads(), 0);
            resident() < AT_REST
        });
    });
}

#[test]
fn turning_the_background_thread_off_joins_it() {
    isolated(|| {
        let mut held = Vec::new();
        for _ in 0..10 {
            set(|settings| settings.background_thread = true);
            held.push(touched(18 * MIB));
            assert_eq!(extra_threads(), 1);
            set(|settings| settings.background_thread = false);
            assert_eq!(extra_threads(), 0);
        }
    });
}
