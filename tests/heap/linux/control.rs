//! Statistics, `trim`, and settings from code and from the environment.

use std::time::Duration;

use tensorheap::{Settings, settings, stats, trim};

use super::isolation::{isolated, isolated_with};
use super::process::resident;
use super::{blocks, set};
use crate::block::Block;
use crate::{KIB, MIB};

#[test]
fn stats_follow_small_and_large_blocks() {
    isolated(|| {
        set(|settings| settings.delay = Duration::MAX);
        for (count, size) in [(16 * KIB, KIB), (4, 4 * MIB)] {
            let mut held = Vec::with_capacity(count);
            let before = stats();
            held.extend((0..count).map(|_| Block::new(size)));
            let during = stats();
            held.clear();
            let after = stats();
            assert!((during.live_bytes - before.live_bytes).abs_diff(16 * MIB) <= 32 * KIB, "{during:?}");
            assert_eq!(after.live_bytes, before.live_bytes);
            assert!(
                after.cached_bytes >= 16 * MIB && after.mapped_bytes >= after.live_bytes + after.cached_bytes
            );
            assert!(
                (during.live_bytes..during.live_bytes + 2 * MIB).contains(&after.peak_bytes),
                "{after:?}"
            );
        }
    });
}

#[test]
fn the_peak_can_be_reset_to_what_is_live() {
    for aside in ["0", "1"] {
        isolated_with(&[("TENSORHEAP_STEP_ASIDE", aside)], "", || {
            let _held = Block::new(4 * MIB);
            drop(Block::new(20 * MIB));
            tensorheap::reset_peak();
            assert_eq!(stats().peak_bytes / (4 * MIB), 1);
            drop(Block::new(8 * MIB));
            assert_eq!(stats().peak_bytes / (4 * MIB), 3);
        });
    }
}

#[test]
fn stats_account_for_what_is_resident() {
    isolated(|| {
        set(|settings| settings.delay = Duration::MAX);
        let _held = [blocks(10_000, 2000), blocks(4, 5 * MIB)];
        drop(blocks(3, 7 * MIB));
        let (stats, resident) = (stats(), resident());
        assert!(
            resident.abs_diff(stats.live_bytes + stats.cached_bytes) < 4 * MIB,
            "{resident} and {stats:?}"
        );
    });
}

#[test]
fn trim_gives_back_now_and_keeps_what_is_live() {
    isolated(|| {
        set(|settings| settings.delay = Duration::MAX);
        let spike = [blocks(20_000, 1000), blocks(8, 4 * MIB)];
        let _survivors = [Block::new(1000), Block::new(MIB)];
        drop(spike);
        assert!(resident() > 50 * MIB);
        trim();
        assert!(resident() < 4 * MIB && stats().cached_bytes < 3 * MIB, "{} and {:?}", resident(), stats());
    });
}

#[test]
fn the_cache_cap_and_a_zero_delay_act_at_once() {
    for (variable, most) in
        [(("TENSORHEAP_CACHE_CAP", "8MiB"), 12 * MIB), (("TENSORHEAP_DELAY_MS", "0"), 4 * MIB)]
    {
        isolated_with(&[variable], "", || {
            drop(blocks(12, 4 * MIB));
            assert!(resident() < most, "{}", resident());
        });
    }
}

#[test]
fn settings_come_from_the_environment_and_code_overrides_them() {
    let variables = [
        ("TENSORHEAP_CACHE_CAP", "1.5G"),
        ("TENSORHEAP_DELAY_MS", " 250 "),
        ("TENSORHEAP_HUGE_PAGES", "0"),
        ("TENSORHEAP_BACKGROUND_THREAD", "off"),
        ("TENSORHEAP_LIMIT", "512MiB"),
    ];
    isolated_with(&variables, "", || {
        let found = settings();
        assert_eq!((found.cache_cap_bytes, found.limit_bytes), (Some(1536 * MIB), Some(512 * MIB)));
        assert_eq!((found.delay.as_millis(), found.huge_pages, found.background_thread), (250, false, false));
        tensorheap::configure(Settings::default());
        assert_eq!(settings(), Settings::default());
    });
}

#[test]
fn a_bad_value_gets_one_line_and_the_default() {
    let (size, switch, long) = ("a size such as 512MiB", "0 or 1", "9".repeat(5000));
    let cases = [
        ("TENSORHEAP_CACHE_CAP", "lots", "lots", size),
        ("TENSORHEAP_LIMIT", "-1", "-1", size),
        ("TENSORHEAP_LIMIT", &long, &long[..64], size),
        ("TENSORHEAP_DELAY_MS", "1.5", "1.5", "a whole number of milliseconds"),
        ("TENSORHEAP_HUGE_PAGES", "2", "2", switch),
        ("TENSORHEAP_BACKGROUND_THREAD", "two\nlines", "two?lines", switch),
    ];
    for (name, value, shown, expected) in cases {
        let line = format!("tensorheap: {name}={shown} is not {expected}; using the default\n");
        isolated_with(&[(name, value)], &line, || assert_eq!(settings(), Settings::default()));
    }
}

#[test]
fn an_empty_value_is_as_good_as_none() {
    isolated_with(&[("TENSORHEAP_LIMIT", "")], "", || assert_eq!(settings(), Settings::default()));
}
