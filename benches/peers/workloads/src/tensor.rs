//! Few, large, short-lived blocks.

use crate::block::log_uniform;
use crate::script::{Content, Script};
use fastrand::Rng;
use harness::{GIB, MIB, Meter, WarmPages, mix};
use ndarray::{Array1, ArrayView1, ArrayViewMut1, Zip};
use std::collections::VecDeque;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::DerefMut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;

fn operand(index: usize, seed: usize) -> f32 {
    ((index + seed) % 251) as f32
}

/// Times `evaluate` once it is warm. It returns the element of its result that it is asked for.
fn steady_state(meter: &mut Meter, bytes: usize, mut evaluate: impl FnMut(usize) -> f32) -> u64 {
    let mut repeat =
        |count| (0..count).map(|turn| evaluate(turn * 7919 % (bytes / size_of::<f32>())) as u64).fold(0, mix);
    repeat(2);
    meter.time(|| repeat(2 * GIB / bytes))
}

pub fn temporaries(meter: &mut Meter, bytes: usize) -> u64 {
    let len = bytes / size_of::<f32>();
    let [a, b, c] = [1, 2, 3].map(|seed| Array1::from_shape_fn(len, |index| operand(index, seed)));
    steady_state(meter, bytes, |index| black_box(&a * &b + &c)[index])
}

/// ndarray makes one temporary for the product, and adds to it in place.
pub fn temporaries_at_limit(meter: &mut Meter, bytes: usize) -> u64 {
    /// Keeps equal indices of the four arrays out of the same cache sets.
    const STAGGER_BYTES: usize = 17 * 64;
    let len = bytes / size_of::<f32>();
    let mut pages = WarmPages::new(4 * (bytes + STAGGER_BYTES));
    // SAFETY: any bytes are an `f32`.
    let mut arrays = unsafe { pages.elements::<f32>() }.chunks_mut(len + STAGGER_BYTES / size_of::<f32>());
    let [a, b, c] = [1, 2, 3].map(|seed| {
        let array = &mut arrays.next().unwrap()[..len];
        array.iter_mut().enumerate().for_each(|(index, element)| *element = operand(index, seed));
        ArrayView1::from(&*array)
    });
    let mut result = ArrayViewMut1::from(&mut arrays.next().unwrap()[..len]);
    steady_state(meter, bytes, |index| {
        Zip::from(&a).and(&b).map_assign_into(&mut result, |a, b| a * b);
        result += &c;
        black_box(&mut result)[index]
    })
}

/// The activations of a two-layer transformer, whose attention scores grow with the square of the length.
pub fn inference() -> Script {
    let mut rng = Rng::with_seed(9);
    let mut script = Script::new(align_of::<f32>());
    let mut kept = Vec::new();
    for request in 0..48 {
        let len = rng.usize(40..=1024);
        let (hidden_bytes, score_bytes) = (len * 4096, len * len * 64);
        let mut hidden = script.make(hidden_bytes, Content::Filled);
        for _layer in 0..2 {
            let [query, key, value] = [(); 3].map(|()| script.make(hidden_bytes, Content::From(hidden)));
            let mut last = query;
            for bytes in [score_bytes, score_bytes, hidden_bytes, 4 * hidden_bytes, hidden_bytes] {
                let next = script.make(bytes, Content::From(last));
                script.free(std::mem::replace(&mut last, next));
            }
            script.free(std::mem::replace(&mut hidden, last));
            let expiry = if rng.u8(..4) == 0 { request + rng.usize(1..=8) } else { request };
            kept.extend([(key, expiry), (value, expiry)]);
        }
        kept.push((hidden, request + 1));
        kept.extract_if(.., |(_, expiry)| *expiry == request).for_each(|(id, _)| script.free(id));
    }
    script
}

pub fn zeroed() -> Script {
    let mut rng = Rng::with_seed(10);
    let mut script = Script::new(align_of::<f32>());
    let mut live = VecDeque::new();
    for _ in 0..120 {
        live.push_back(script.make(log_uniform(&mut rng, MIB..=128 * MIB), Content::Updated));
        if live.len() == 3 {
            script.free(live.pop_front().unwrap());
        }
    }
    script
}

const LARGEST_BATCH_WORDS: usize = 32 * MIB / size_of::<u64>();
const LOADER_THREADS: usize = 2;
const QUEUED_BATCHES: usize = 2;

/// Loads batches into buffers from `take`, which hold at least the words asked for.
fn load<Buffer>(meter: &mut Meter, take: impl Fn(usize) -> Buffer + Sync, give_back: impl Fn(Buffer)) -> u64
where
    Buffer: DerefMut<Target = [MaybeUninit<u64>]> + Send,
{
    let (live_words, peak_words) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let produce = |seed, sender: mpsc::SyncSender<_>| {
        let mut rng = Rng::with_seed(seed);
        for _ in 0..120 {
            let words = rng.usize(LARGEST_BATCH_WORDS / 32..=LARGEST_BATCH_WORDS);
            peak_words.fetch_max(live_words.fetch_add(words, Relaxed) + words, Relaxed);
            let mut buffer = take(words);
            buffer[..words].fill(MaybeUninit::new(rng.u64(..)));
            sender.send((buffer, words)).unwrap();
        }
    };
    let consume = |(buffer, words): (Buffer, usize)| {
        // SAFETY: the producer filled these words.
        let sum = unsafe { buffer[..words].assume_init_ref() }.iter().copied().fold(0, u64::wrapping_add);
        give_back(buffer);
        live_words.fetch_sub(words, Relaxed);
        sum
    };
    let checksum = meter.time(|| {
        thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(QUEUED_BATCHES);
            for (seed, sender) in (0..).zip(vec![sender; LOADER_THREADS]) {
                scope.spawn(move || produce(seed, sender));
            }
            receiver.into_iter().map(consume).fold(0, u64::wrapping_add)
        })
    });
    meter.set_peak_live_bytes(peak_words.into_inner() * size_of::<u64>());
    checksum
}

pub fn loader(meter: &mut Meter) -> u64 {
    load(meter, Box::new_uninit_slice, drop)
}

/// A buffer for each batch that can be under way, the one used last being used first.
pub fn loader_at_limit(meter: &mut Meter) -> u64 {
    let buffers = LOADER_THREADS + QUEUED_BATCHES + 1;
    let mut pages = WarmPages::new(buffers * LARGEST_BATCH_WORDS * size_of::<u64>());
    // SAFETY: any bytes are a `MaybeUninit`.
    let idle = Mutex::new(Vec::from_iter(unsafe { pages.elements() }.chunks_mut(LARGEST_BATCH_WORDS)));
    load(meter, |_| idle.lock().unwrap().pop().unwrap(), |buffer| idle.lock().unwrap().push(buffer))
}

const GROWN_WORDS: usize = 256 * MIB / size_of::<u64>();
const ROW_WORDS: usize = 512;

/// Times `grow`, which lays rows end to end and returns a sample of the result.
fn grow_repeatedly(meter: &mut Meter, mut grow: impl FnMut(&[u64]) -> u64) -> u64 {
    let row = |turn| std::array::from_fn::<_, ROW_WORDS, _>(|index| index as u64 + turn);
    meter.time(|| (0..6).map(|turn| grow(black_box(&row(turn)))).fold(0, mix))
}

fn sample(words: &[u64]) -> u64 {
    black_box(words).iter().copied().step_by(65_537).fold(0, mix)
}

pub fn growing_vec(meter: &mut Meter) -> u64 {
    grow_repeatedly(meter, |row| {
        let mut words = Vec::new();
        while words.len() < GROWN_WORDS {
            words.extend_from_slice(row);
        }
        sample(&words)
    })
}

pub fn growing_vec_at_limit(meter: &mut Meter) -> u64 {
    let mut pages = WarmPages::new(GROWN_WORDS * size_of::<u64>());
    // SAFETY: any bytes are a `u64`.
    let words = unsafe { pages.elements::<u64>() };
    grow_repeatedly(meter, |row| {
        words.chunks_mut(row.len()).for_each(|chunk| chunk.copy_from_slice(row));
        sample(words)
    })
}

/// The gradient of an embedding table: zeroes but for a few rows.
pub fn sparse_tables(meter: &mut Meter) -> u64 {
    const ROW: usize = 64;
    let mut rng = Rng::with_seed(11);
    let mut checksum = 0;
    let mut next_table = || {
        let rows = rng.usize(32 * MIB..=256 * MIB) / size_of::<[f32; ROW]>();
        let mut table = black_box(vec![0f32; rows * ROW]);
        for _ in 0..256 {
            let row = &mut table[rng.usize(..rows) * ROW..][..ROW];
            row.iter_mut().for_each(|element| *element += 1.0);
            checksum = mix(checksum, row.iter().sum::<f32>() as u64);
        }
        black_box(table)
    };
    let last = meter.time(|| {
        (1..100).for_each(|_| drop(next_table()));
        next_table()
    });
    meter.mark_steady_state();
    drop(last);
    checksum
}
