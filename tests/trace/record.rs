use std::hint::black_box;
use std::thread;

use tensorheap::TensorHeap;
use tensorheap::allocator_api2::vec::Vec as VecIn;
use tensorheap::trace::{AllocTrace, Event, Recorder};

/// Every test in this binary allocates through it. Only one starts it.
#[global_allocator]
static HEAP: Recorder<TensorHeap> = Recorder::new(TensorHeap);

fn rows(trace: &AllocTrace) -> String {
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    String::from_utf8(text).unwrap().lines().skip(1).collect::<Vec<_>>().join(" ")
}

#[test]
fn small_and_earlier_blocks_stay_out_and_a_resize_is_a_free_and_an_alloc() {
    let recorder = Recorder::new(TensorHeap);
    let block = |bytes| VecIn::<u8, _>::with_capacity_in(bytes, &recorder);
    let earlier = block(5000);
    recorder.start(1000);
    let mut grows = block(999);
    recorder.step();
    drop((earlier, block(1000)));
    grows.reserve_exact(2000);
    grows.reserve_exact(3000);
    assert!(grows.try_reserve_exact(isize::MAX as usize / 2).is_err());
    grows.shrink_to(10);
    let expected = "step,,, alloc,0,1000,0 free,0,,0 alloc,1,2000,0 free,1,,0 alloc,2,3000,0 free,2,,0 alloc,3,3000,0 free,3,,0";
    assert_eq!(rows(&recorder.finish().unwrap()), expected);
    assert!(recorder.finish().is_err());
}

#[test]
fn the_global_allocator_records_every_thread_and_never_its_own_log() {
    // Other tests allocate meanwhile, but not these sizes.
    const SIZES: [u64; 2] = [77_773, 177_787];
    HEAP.start(0);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..500 {
                    let mut block = black_box(vec![0u8; SIZES[0] as usize]);
                    block.reserve_exact((SIZES[1] - SIZES[0]) as usize);
                    black_box(block);
                }
            });
        }
    });
    let trace = HEAP.finish().unwrap();
    for size in SIZES {
        let count = |test: &dyn Fn(&&Event) -> bool| trace.events().iter().filter(test).count();
        assert_eq!(count(&|event| matches!(event, Event::Alloc { bytes, .. } if *bytes == size)), 2000);
        assert_eq!(count(&|event| matches!(event, Event::Free { bytes, .. } if *bytes == size)), 2000);
    }
}
