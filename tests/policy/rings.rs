//! Work that waits for itself, by whatever way, gets an error.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use tensorheap::arena::{Budget, Reclaim};
use tensorheap::policy::dataset::{DatasetCache, DatasetOptions, PreloadState};
use tensorheap::policy::{Checkpointer, Lazy};
use tensorheap::{Error, Result};

use crate::bytes;
use crate::waiting::ends;

type Call = Arc<dyn Fn() -> Result<()> + Send + Sync>;

/// Each makes a call whose work, on this thread or another, is `inner`.
const LINKS: [fn(Call) -> Call; 6] = [lazy, recipe, load, prefetch, preload, reclaimer];

fn lazy(inner: Call) -> Call {
    let lazy = Lazy::new(move || inner().map(|()| bytes(1)));
    Arc::new(move || lazy.get().map(drop))
}

fn recipe(inner: Call) -> Call {
    let checkpoints = Checkpointer::new(1);
    let replay = move |run: &tensorheap::policy::Run<'_>| {
        if run.is_replay() { inner() } else { Ok(()) }.map(|()| bytes(1))
    };
    checkpoints
        .compute("x", &[], 1.0, replay)
        .map(drop)
        .and_then(|()| checkpoints.store("y", bytes(1), 1.0))
        .unwrap();
    Arc::new(move || checkpoints.get::<u8>("x").map(drop))
}

fn cache(inner: Call) -> DatasetCache<u8, ()> {
    DatasetOptions::new().threads(1).build_fn(0..2, move |_| inner())
}

fn load(inner: Call) -> Call {
    let cache = cache(inner);
    Arc::new(move || cache.get(&0).map(drop))
}

fn prefetch(inner: Call) -> Call {
    let cache = cache(inner);
    Arc::new(move || cache.prefetch(0..2).map(|(_, sample)| sample.map(drop)).fold(Ok(()), Result::and))
}

fn preload(inner: Call) -> Call {
    let cache = cache(inner);
    Arc::new(move || {
        let preload = cache.preload();
        match preload.wait().state {
            PreloadState::Failed(error) => Err(error),
            _ => preload.errors().pop().map_or(Ok(()), |(_, error)| Err(error)),
        }
    })
}

fn reclaimer(inner: Call) -> Call {
    struct Asker(Call, Mutex<Result<()>>);
    impl Reclaim for Asker {
        fn name(&self) -> &str {
            "asker"
        }
        fn held_bytes(&self) -> usize {
            0
        }
        fn reclaim(&self, _: usize) -> usize {
            *self.1.lock().unwrap() = self.0();
            0
        }
    }
    let (budget, asker) = (Budget::new(1), Arc::new(Asker(inner, Mutex::new(Ok(())))));
    budget.register(&asker);
    let full = budget.charge(1).unwrap();
    Arc::new(move || {
        let refused = full.budget().charge(1).map(drop);
        asker.1.lock().unwrap().clone().and(refused)
    })
}

/// A call to what is yet to be made.
fn late() -> (Call, Arc<OnceLock<Call>>) {
    let target = Arc::new(OnceLock::<Call>::new());
    let link = target.clone();
    (Arc::new(move || link.wait()()), target)
}

#[test]
fn every_ring_of_two_ends_with_an_error_on_one_thread_and_on_two() {
    for (first, second, threads) in (0..72).map(|case| (case % 6, case / 6 % 6, 1 + case / 36)) {
        let (back, target) = late();
        let (began, calls) =
            (Arc::new([OnceLock::new(), OnceLock::new()]), [first, second].map(|link| LINKS[link]));
        // Both are at work before either asks for the other.
        let meeting = |side: usize, inner: Call| -> Call {
            let began = began.clone();
            Arc::new(move || {
                began[side].get_or_init(|| ());
                began[..threads].iter().for_each(|began| *began.wait());
                inner()
            })
        };
        let other = calls[1](meeting(1, back));
        let one = target.get_or_init(|| calls[0](meeting(0, other.clone()))).clone();
        let outcomes = ends(move || {
            let threads: Vec<_> =
                [one, other].into_iter().take(threads).map(|call| thread::spawn(move || call())).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        });
        // A request from inside a reclaimer waits for nobody, and is just refused.
        let may_be_refused = first == 5 || second == 5;
        for outcome in outcomes {
            let is_right = matches!(outcome, Err(Error::Cycle))
                || (may_be_refused && matches!(outcome, Err(Error::OutOfMemory(_))));
            assert!(is_right, "{first} and {second} on {threads}: {outcome:?}");
        }
    }
}

#[test]
fn a_chain_that_is_no_ring_gives_no_error() {
    let chain = LINKS[..5].iter().fold(Arc::new(|| Ok(())) as Call, |inner, link| link(inner));
    ends(move || thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| chain().unwrap()))));
}
