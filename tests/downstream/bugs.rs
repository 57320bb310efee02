//! A user's program with planted bugs, for `.ci/heavy/user-bugs`. The variable `BUG` chooses one.

use std::alloc::{Layout, alloc, dealloc, realloc};
use std::hint::black_box;
use std::{env, ptr};

use tensorheap::TensorHeap;
use tensorheap::allocator_api2::vec::Vec as VecIn;

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

fn layout(size: usize, align: usize) -> Layout {
    Layout::from_size_align(size, align).unwrap()
}

pub fn main() {
    let size = env::var("SIZE").map_or(1000, |size| size.parse().unwrap());
    // SAFETY: none, but for the correct program.
    unsafe {
        let block = || black_box(alloc(layout(size, 1)));
        match &*env::var("BUG").unwrap() {
            "none" => correct(size),
            "overrun" => block().add(size).write_volatile(1),
            "underrun" => block().sub(1).write_volatile(1),
            "use-after-free" => {
                let stale = block();
                dealloc(stale, layout(size, 1));
                _ = (block(), stale.read_volatile());
            }
            "use-after-realloc" => {
                let stale = block();
                _ = (black_box(realloc(stale, layout(size, 1), size - 1)), stale.read_volatile());
            }
            "double-free" => {
                [block(); 2].into_iter().for_each(|twice| dealloc(black_box(twice), layout(size, 1)))
            }
            "uninitialised" => _ = (block().read_volatile() == 1).then(|| println!("one")),
            "leak" => (0..10).for_each(|_| _ = block()),
            "huge" => drop(black_box(Vec::<u8>::with_capacity(100 << 20))),
            "wrong-size" => dealloc(block(), layout(size - 1, 1)),
            "wrong-alignment" => dealloc(block(), layout(size, 4)),
            "wrong-size-in-realloc" => _ = black_box(realloc(block(), layout(size + 1, 1), 2 * size)),
            #[cfg(feature = "arenas")]
            other => arenas::plant(other, size),
            #[cfg(not(feature = "arenas"))]
            other => unimplemented!("{other}"),
        }
    }
}

/// What once gave false reports, and what must still hold.
fn correct(size: usize) {
    unsafe extern "C" {
        safe fn malloc(size: usize) -> *mut u8;
    }
    static mut KEPT: *mut *mut u8 = ptr::null_mut();
    // SAFETY: no other thread uses it.
    unsafe {
        if black_box(KEPT).is_null() {
            // A block of C's that only one of ours points to.
            KEPT = Box::into_raw(Box::new(malloc(size)));
        }
    }
    let before = tensorheap::stats().live_bytes;
    let mut values = VecIn::<u8, _>::with_capacity_in(size, TensorHeap);
    values.resize(values.capacity(), 1);
    let zeros = black_box(vec![0u8; size]);
    assert!(size < 256 || (values.as_ptr().addr() | zeros.as_ptr().addr()) % 64 == 0);
    assert!(zeros[size - 1] == 0 && tensorheap::stats().live_bytes >= before + 2 * size);
    let settings = tensorheap::settings();
    tensorheap::configure(settings.limit_bytes(before + 2 * size + (8 << 20)));
    assert!(black_box(&mut Vec::<u8>::new()).try_reserve(9 << 20).is_err());
    tensorheap::configure(settings);
    #[cfg(feature = "arenas")]
    arenas::correct(size);
}

#[cfg(feature = "arenas")]
mod arenas {
    use std::alloc::Layout;
    use std::ptr::NonNull;

    use tensorheap::allocator_api2::alloc::Allocator;
    use tensorheap::arena::Scratch;
    use tensorheap::policy::Pool;
    use tensorheap::tensor::Tensor;

    use super::{VecIn, layout};

    pub unsafe fn plant(bug: &str, size: usize) {
        let (pool, mut scratch) = (Pool::new(), Scratch::with_capacity(4 * size));
        let [_earlier, block] =
            [(); 2].map(|()| VecIn::<u8, _>::with_capacity_in(size, &scratch).leak().as_ptr());
        let stray = match bug {
            "idle-pool" => pool.zeros::<u8>(&[size]).unwrap().as_slice().unwrap().as_ptr(),
            "scratch-overrun" => block.wrapping_add(size),
            "scratch-reset" => (scratch.reset(), block).1,
            "tensor-overrun" => {
                let tensor = Box::leak(Box::new(Tensor::<u8>::zeros(&[size])));
                tensor.as_slice().unwrap().as_ptr_range().end
            }
            _ => unimplemented!("{bug}"),
        };
        // SAFETY: none.
        unsafe { stray.read_volatile() };
    }

    /// Makes, resizes and frees blocks of any alignment, in any order.
    fn churn(scratch: &Scratch, mut seed: usize) {
        let mut roll = |sides: usize| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            (seed >> 33) % sides
        };
        let mut blocks = [None::<(NonNull<u8>, Layout)>; 3];
        for _ in 0..2000 {
            let (size, slot) = (roll(3000) >> roll(12), &mut blocks[roll(3)]);
            let new = layout(size, 1 << roll(11));
            // SAFETY: each block is passed with its layout, and written within it.
            unsafe {
                let block = match slot.take() {
                    None => scratch.allocate(new),
                    Some((block, old)) if roll(4) == 0 => {
                        scratch.deallocate(block, old);
                        scratch.allocate_zeroed(new)
                    }
                    Some((block, old)) if size >= old.size() => scratch.grow(block, old, new),
                    Some((block, old)) => scratch.shrink(block, old, new),
                };
                *slot = Some((block.unwrap().cast::<u8>(), new));
                blocks.iter().flatten().for_each(|(block, layout)| block.write_bytes(1, layout.size()));
            }
        }
    }

    pub fn correct(size: usize) {
        let (pool, mut scratch) = (Pool::new(), Scratch::new());
        for step in 1..4 {
            pool.get::<u8>(&[size]).unwrap().fill(1).unwrap();
            churn(&scratch, step);
            Tensor::<u8, _>::zeros_in(&[size], &scratch).clone().sum();
            scratch.reset();
        }
        // Red zones do not use up the room that was asked for.
        let scratch = Scratch::with_capacity(100 * 64);
        let capacity = scratch.stats().capacity_bytes;
        (0..100).for_each(|_| _ = VecIn::<u8, _>::with_capacity_in(64, &scratch).leak());
        assert_eq!(scratch.stats().capacity_bytes, capacity);
    }
}
