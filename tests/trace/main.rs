//! Reading, recording, estimating, replaying and drawing traces.
#![cfg(feature = "trace")]

mod builder;
mod estimate;
mod plot;
mod pytorch;
mod read_csv;
mod read_jsonl;
mod record;
mod replay;
mod snapshot;

use std::path::PathBuf;

/// A file or folder of the reference traces.
fn shared(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../shared/traces").join(name)
}

/// Asserts that reading failed on this line, for a cause that contains these words.
#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: tensorheap::Result<T>, at: u64, words: &str) {
    match result {
        Err(tensorheap::Error::Format { line, cause, .. }) => {
            assert!(cause.contains(words), "{cause:?} lacks {words:?}");
            assert_eq!(line, Some(at), "{cause}");
        }
        other => panic!("expected {words:?} on line {at}, got {other:?}"),
    }
}
