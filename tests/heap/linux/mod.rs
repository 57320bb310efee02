//! The tests of the native heap. Nearly all watch or change the whole process, so each has its own.

mod aside;
mod control;
mod errno;
mod exhaustion;
mod footprint;
mod fork;
mod giving_back;
mod isolation;
mod kernel;
mod loading;
mod mappings;
#[cfg(any(feature = "checked", feature = "asan"))]
mod misuse;
mod process;
mod promise;
mod threads;

use tensorheap::Settings;

fn set(change: impl FnOnce(&mut Settings)) {
    let mut settings = tensorheap::settings();
    change(&mut settings);
    tensorheap::configure(settings);
}

/// Waits for half a minute of running time, without allocating.
#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let holds_after_a_nap = |_| {
        std::thread::sleep(std::time::Duration::from_millis(5));
        holds()
    };
    assert!((0..6000).any(holds_after_a_nap), "it never came to pass");
}

fn blocks(count: usize, size: usize) -> Vec<crate::block::Block> {
    (0..count).map(|_| crate::block::Block::new(size)).collect()
}

/// Resident, at the cost of one write to each page.
fn touched(size: usize) -> Vec<u8> {
    let mut bytes = Vec::<u8>::with_capacity(size);
    let (start, mut offset) = (bytes.as_mut_ptr(), 0);
    // An iterator would take most of the time in a debug build.
    while offset < size {
        // SAFETY: it is within the capacity.
        unsafe { *start.add(offset) = 1 };
        offset += 4096;
    }
    std::hint::black_box(bytes)
}

/// Keeps the first, third, fifth and so on.
fn drop_every_other<T>(items: &mut Vec<T>) {
    let mut keep = false;
    items.retain(|_| {
        keep = !keep;
        keep
    });
}
