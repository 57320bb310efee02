//! The contestants, behind one interface. Each is bounded in bytes and loads on a miss.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensorheap::policy::dataset::{DatasetCache, DatasetOptions, Eviction};
use tensorheap::tensor::Tensor;

pub const SAMPLE_BYTES: usize = 64;

pub type Sample = Tensor<u8>;

static LOADS: AtomicUsize = AtomicUsize::new(0);

/// The loads so far, by every cache.
pub fn loads() -> usize {
    LOADS.load(Relaxed)
}

pub fn load() -> Sample {
    LOADS.fetch_add(1, Relaxed);
    Tensor::zeros(&[SAMPLE_BYTES])
}

pub trait Cache: Sync {
    fn with_room_for(samples: usize) -> Self;
    fn read(&self, id: usize) -> Arc<Sample>;
}

pub struct Ours<const LRU: bool>(DatasetCache<usize, Sample>);

impl<const LRU: bool> Cache for Ours<LRU> {
    fn with_room_for(samples: usize) -> Self {
        let eviction = if LRU { Eviction::LeastRecentlyUsed } else { Eviction::Never };
        let options = DatasetOptions::new().max_bytes(samples * 1024).eviction(eviction);
        Self(options.build_fn([], |_| Ok(load())))
    }

    #[inline]
    fn read(&self, id: usize) -> Arc<Sample> {
        self.0.get(&id).expect("loads succeed")
    }
}

#[derive(Clone)]
struct Bytes;

impl quick_cache::Weighter<usize, Arc<Sample>> for Bytes {
    fn weight(&self, _: &usize, sample: &Arc<Sample>) -> u64 {
        sample.len() as u64
    }
}

pub struct Quick(quick_cache::sync::Cache<usize, Arc<Sample>, Bytes>);

impl Cache for Quick {
    fn with_room_for(samples: usize) -> Self {
        Self(quick_cache::sync::Cache::with_weighter(samples, (samples * SAMPLE_BYTES) as u64, Bytes))
    }

    #[inline]
    fn read(&self, id: usize) -> Arc<Sample> {
        // A plain `get` first, so that hits take the shortest path it has.
        self.0.get(&id).unwrap_or_else(|| {
            let Ok(sample) = self.0.get_or_insert_with(&id, || Ok::<_, Infallible>(Arc::new(load())));
            sample
        })
    }
}

/// With the hasher that the other two use, in place of its slower default.
pub struct Moka(moka::sync::Cache<usize, Arc<Sample>, foldhash::fast::RandomState>);

impl Cache for Moka {
    fn with_room_for(samples: usize) -> Self {
        let builder = moka::sync::Cache::builder().max_capacity((samples * SAMPLE_BYTES) as u64);
        let builder = builder.weigher(|_, sample: &Arc<Sample>| sample.len() as u32);
        Self(builder.build_with_hasher(Default::default()))
    }

    #[inline]
    fn read(&self, id: usize) -> Arc<Sample> {
        self.0.get_with(id, || Arc::new(load()))
    }
}
