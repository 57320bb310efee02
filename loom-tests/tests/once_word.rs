//! How threads agree on the heap's one pthread key.

use loom::cell::UnsafeCell;
use loom_tests::sync;
use sync::Arc;
use sync::atomic::AtomicU64;

#[path = "../../src/os/once_word.rs"]
mod once_word;

/// The word, and for each thread's key whether it exists.
type Shared = (AtomicU64, [UnsafeCell<bool>; 3]);

/// The last thread cannot make a key.
fn get_key((word, exists): &Shared, thread: u32) -> Option<u32> {
    // SAFETY: loom fails the test unless the protocol orders the accesses.
    let set = |key: u32, value| exists[key as usize].with_mut(|exists| unsafe { *exists = value });
    let make = || (thread < 2).then_some(thread).inspect(|&key| set(key, true));
    let key = once_word::get_or_make(word, make, |key| set(key, false));
    // SAFETY: as above.
    assert!(key.is_none_or(|key| exists[key as usize].with(|exists| unsafe { *exists })));
    key
}

#[test]
fn all_threads_get_one_key_and_the_others_are_discarded() {
    loom::model(|| {
        let shared = Arc::new((AtomicU64::new(0), [(); 3].map(|()| UnsafeCell::new(false))));
        let others = [1, 2].map(|thread| {
            let shared = shared.clone();
            loom::thread::spawn(move || get_key(&shared, thread))
        });
        let key = get_key(&shared, 0).unwrap();
        let [second, third] = others.map(|thread| thread.join().unwrap());
        assert!(second == Some(key) && third.is_none_or(|third| third == key));
        // SAFETY: the other threads have ended.
        assert!(!shared.1[1 - key as usize].with(|exists| unsafe { *exists }));
    });
}
