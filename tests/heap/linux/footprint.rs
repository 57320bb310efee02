//! How much memory a program ends up with, and in what pages.

use super::isolation::{isolated, isolated_with};
use super::process::{figure, peak_resident, resident, status};
use super::{blocks, drop_every_other, touched};
use crate::MIB;
use crate::block::{Block, layout};

pub fn huge_bytes() -> usize {
    figure("/proc/self/smaps_rollup", "AnonHugePages:")
}

/// Whether any mapping has asked for huge pages. The kernel is free not to grant them.
fn asks_for_huge_pages() -> bool {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    maps.lines().filter(|line| line.starts_with("VmFlags:")).any(|flags| flags.contains(" hg"))
}

#[test]
fn a_trivial_program_has_little_memory_no_extra_thread_and_no_huge_page() {
    isolated(|| {
        drop((1..200).map(|step| Block::new(10 * step)).collect::<Vec<_>>());
        assert!(resident() < 3 * MIB / 2, "{}", resident());
        assert_eq!(status("Threads:"), 2, "the harness has two");
        let _still_a_small_heap = Block::new(4 * MIB);
        assert!(!asks_for_huge_pages() && huge_bytes() == 0);
    });
}

#[test]
fn huge_pages_come_with_a_big_heap_and_change_nothing_process_wide() {
    isolated(|| {
        let read = |name| std::fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}"));
        let offered = read("enabled").is_ok_and(|modes| !modes.contains("[never]"))
            && read("hpage_pmd_size").is_ok_and(|size| size.trim() == "2097152");
        let enabled = status("THP_enabled:");
        let _big = Block::new(32 * MIB);
        assert_eq!((asks_for_huge_pages(), status("THP_enabled:")), (offered, enabled));
    });
}

#[test]
fn huge_pages_can_be_turned_off() {
    isolated_with(&[("TENSORHEAP_HUGE_PAGES", "0")], "", || {
        let _big = Block::new(32 * MIB);
        assert!(!asks_for_huge_pages() && huge_bytes() == 0);
    });
}

#[test]
fn zeroing_leaves_fresh_and_purged_memory_untouched() {
    isolated(|| {
        drop(Block::new(32 * MIB));
        tensorheap::trim();
        let table = std::hint::black_box(vec![0u8; 256 * MIB]);
        assert!(resident() < 8 * MIB, "{}", resident());
        assert!(crate::block::is_all(&table[..40 * MIB], 0));
    });
}

#[test]
fn realloc_of_a_large_block_needs_no_second_copy() {
    isolated(|| {
        let mut growing = Block::new(32 * MIB);
        let mut obstacles = Vec::new();
        for size in [40 * MIB, 48 * MIB, 64 * MIB] {
            obstacles.push(Block::new(3 * MIB));
            assert!(growing.resize(size));
        }
        assert!(peak_resident() < 88 * MIB, "{}", peak_resident());
    });
}

#[test]
fn scattered_free_memory_serves_a_longer_block() {
    isolated(|| {
        let mut held = blocks(8, 10 * MIB);
        drop_every_other(&mut held);
        let before = peak_resident();
        let _longer_than_any_gap = Block::zeroed(layout(28 * MIB, 1));
        assert!(peak_resident() < before + 8 * MIB, "{before}, then {}", peak_resident());
    });
}

#[test]
#[ignore = "writes to 500 MB sixty times over"]
fn long_runs_stay_near_the_live_bytes_while_threads_come_and_stay() {
    isolated(|| {
        let trace = include_str!("../../../benches/traces/cpu_resnet18_train.csv");
        let events = trace.lines().filter_map(|line| match line.split(',').collect::<Vec<_>>()[..] {
            ["alloc", id, bytes, _] => Some((id.parse().unwrap(), bytes.parse().unwrap())),
            ["free", id, ..] => Some((id.parse().unwrap(), 0)),
            _ => None,
        });
        let events: Vec<(usize, usize)> = events.collect();
        for pass in 0..60 {
            let mut live = vec![Vec::new(); events.len()];
            for (index, &(id, bytes)) in events.iter().enumerate() {
                live[id] = touched(bytes);
                if index == pass * 61 {
                    std::thread::spawn(|| (blocks(3, 1000), std::thread::park()));
                }
            }
        }
        let (live, peak) = (483_945_992, peak_resident());
        assert!((live..live + live / 20 + 16 * MIB).contains(&peak), "{peak}");
    });
}
