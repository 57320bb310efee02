//! Observers. `.ci/checks/tensorboard` has Python read the event files back.

use std::sync::{Arc, Mutex};

use tensorheap::Error;
use tensorheap::policy::dataset::{Metric, PreloadState};

use crate::support::*;

#[test]
fn each_read_and_each_thousand_preloaded_is_timed_under_the_datasets_name() {
    let tags = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&tags);
    let observer = move |name: &str, metric: Metric, _| log.lock().unwrap().push(format!("{name}/{metric}"));
    let cache = room_for(3000).name("stars").observer(observer).build_fn(0..2500, load);
    cache.preload().wait();
    read(&cache, [0, 2600]);
    cache.peek(&0);
    cache.prefetch([1, 2601]).for_each(drop);
    let expected = [
        "preload_1k_obj_s",
        "preload_1k_obj_s",
        "cache_hit_s",
        "cache_miss_s",
        "cache_hit_s",
        "cache_miss_s",
    ];
    assert_eq!(*tags.lock().unwrap(), expected.map(|metric| format!("stars/{metric}")));
}

#[test]
fn an_observers_panic_on_a_background_thread_is_reported() {
    let cache = room_for(1000).observer(|_: &str, _, _| panic!("no log")).build_fn(0..1000, load);
    assert!(matches!(cache.prefetch([0]).next(), Some((0, Err(Error::Panicked(_))))));
    assert!(matches!(cache.preload().wait().state, PreloadState::Failed(Error::Panicked(_))));
}

#[cfg(feature = "tensorboard")]
mod tensorboard {
    use std::time::Duration;
    use std::{env, fs};

    use tensorheap::policy::dataset::{Observer, TensorBoard};

    use super::*;

    /// `.ci/checks/tensorboard` names a folder for these events, and knows their values.
    #[test]
    fn values_reach_the_file_on_flush_and_on_drop() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = env::var_os("TENSORHEAP_TEST_EVENTS").map_or(scratch.path().join("run"), Into::into);
        let board = TensorBoard::create(folder).unwrap();
        let path = board.path().to_owned();
        let count = |tag: &str| {
            fs::read(&path).unwrap().windows(tag.len()).filter(|at| *at == tag.as_bytes()).count()
        };

        (0..300).for_each(|step| board.record("known", Metric::CacheMiss, Duration::from_millis(125 * step)));
        board.record(&"é".repeat(100), Metric::CacheHit, Duration::from_nanos(40));
        board.flush().unwrap();
        assert_eq!(count("known/cache_miss_s"), 300);

        let cache = room_for(3000).name("train").observer(board).build_fn(0..2000, load);
        cache.preload().wait();
        read(&cache, [0, 1, 2, 2000]);
        drop(cache);
        assert_eq!(
            ["train/cache_hit_s", "train/cache_miss_s", "train/preload_1k_obj_s"].map(count),
            [3, 1, 2]
        );
    }

    #[test]
    fn two_boards_in_one_folder_have_their_own_files() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| TensorBoard::create(&folder).unwrap());
        assert_ne!(first.path(), second.path());
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = TensorBoard::create(file.path().join("run")).unwrap_err();
        assert!(error.to_string().starts_with(file.path().to_str().unwrap()));
    }
}
