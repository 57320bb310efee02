//! Timings as a TensorBoard event file: TFRecords that each hold a protobuf `Event`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{fmt, iter, process};

use super::{Metric, Observer};
use crate::sync::Lock;
use crate::{Error, Result};

/// How stale the file may be while values keep coming: a livelier dashboard against more writes.
const FLUSH_EVERY: Duration = Duration::from_secs(2);

const INTEGER: u8 = 0;
const DOUBLE: u8 = 1;
const BYTES: u8 = 2;
const FLOAT: u8 = 5;

/// An [`Observer`] that writes a TensorBoard event file.
///
/// Each duration is a scalar in seconds, tagged `dataset/metric`; its step counts that tag's values
/// from 0. Clones write to the same file, so several datasets can share one. The file is complete
/// after [`flush`](Self::flush), or once the last clone is dropped.
///
/// ```
/// use tensorheap::policy::dataset::{DatasetOptions, TensorBoard};
///
/// # let runs = tempfile::tempdir()?;
/// let board = TensorBoard::create(runs.path().join("first"))?;
/// let cache = DatasetOptions::new().observer(board.clone()).build_fn(0..10, |&id: &u8| Ok(vec![id; 16]));
/// cache.get(&3)?;
/// board.flush()?;
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
pub struct TensorBoard {
    path: PathBuf,
    log: Arc<Lock<Log>>,
}

struct Log {
    /// The first failure takes the file's place: nothing after a torn record could be read.
    file: Result<BufWriter<File>>,
    next_steps: HashMap<String, u64>,
    flushed_at: Duration,
}

impl TensorBoard {
    /// Starts a new event file in `folder`, which is made if need be.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the folder or the file cannot be made.
    pub fn create(folder: impl AsRef<Path>) -> Result<Self> {
        static FILES: AtomicU64 = AtomicU64::new(0);
        let folder = folder.as_ref();
        fs::create_dir_all(folder).map_err(|error| Error::from(error).in_file(folder))?;
        let (now, number) = (wall_time(), FILES.fetch_add(1, Ordering::Relaxed));
        // The fraction of the second tells apart containers whose processes have the same id.
        let (seconds, fraction, process) = (now.as_secs(), now.subsec_nanos(), process::id());
        let path = folder.join(format!("events.out.tfevents.{seconds}.{fraction:09}.{process}.{number}"));
        // `file_version = 3`
        let start =
            |mut file: File| file.write_all(&record(now, &nested(3, b"brain.Event:2"))).map(|()| file);
        let file = File::create_new(&path).and_then(start).map(BufWriter::new);
        let file = file.map_err(|error| Error::from(error).in_file(&path))?;
        let log = Log { file: Ok(file), next_steps: HashMap::new(), flushed_at: now };
        Ok(Self { path, log: Arc::new(Lock::new(log)) })
    }

    /// The event file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes out what is buffered.
    ///
    /// # Errors
    ///
    /// The first write that failed, now or earlier. Such a failure ends the log and does not
    /// disturb the cache.
    pub fn flush(&self) -> Result<()> {
        let mut log = self.log.lock();
        log.attempt(BufWriter::flush);
        log.file.as_ref().map(drop).map_err(|error| error.clone().in_file(&self.path))
    }
}

impl Observer for TensorBoard {
    fn record(&self, dataset: &str, metric: Metric, duration: Duration) {
        let (tag, now) = (format!("{dataset}/{metric}"), wall_time());
        let mut log = self.log.lock();
        let step = log.next_steps.entry(tag.clone()).or_default();
        let event = record(now, &scalar(*step, &tag, duration.as_secs_f32()));
        *step += 1;
        log.attempt(|file| file.write_all(&event));
        if now.abs_diff(log.flushed_at) >= FLUSH_EVERY {
            log.flushed_at = now;
            log.attempt(BufWriter::flush);
        }
    }
}

impl fmt::Debug for TensorBoard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorBoard").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Log {
    fn attempt(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        if let Ok(file) = &mut self.file
            && let Err(error) = write(file)
        {
            self.file = Err(error.into());
        }
    }
}

fn wall_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A TFRecord of `Event { wall_time = 1, ... }`: the length and then the content, each followed by its masked CRC-32C.
/// It is written in one piece, so that a forked child's records never tear its parent's.
fn record(now: Duration, fields: &[u8]) -> Vec<u8> {
    static CRC32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    let masked = |part| CRC32C.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let event = [&[key(1, DOUBLE)][..], &now.as_secs_f64().to_le_bytes(), fields].concat();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &masked(&length), &event, &masked(&event)].concat()
}

/// `step = 2, summary = 5 { value = 1 { tag = 1, simple_value = 2 } }`
fn scalar(step: u64, tag: &str, value: f32) -> Vec<u8> {
    let value = [&nested(1, tag.as_bytes())[..], &[key(2, FLOAT)], &value.to_le_bytes()].concat();
    [vec![key(2, INTEGER)], varint(step), nested(5, &nested(1, &value))].concat()
}

/// A protobuf field starts with its number and its wire type.
fn key(field: u8, wire_type: u8) -> u8 {
    field << 3 | wire_type
}

fn nested(field: u8, content: &[u8]) -> Vec<u8> {
    [&[key(field, BYTES)][..], &varint(content.len() as u64), content].concat()
}

fn varint(value: u64) -> Vec<u8> {
    let rests = iter::successors(Some(value), |rest| Some(rest >> 7).filter(|&rest| rest > 0));
    rests.map(|rest| if rest < 0x80 { rest as u8 } else { rest as u8 | 0x80 }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_is_reported_by_every_later_flush() {
        let folder = tempfile::tempdir().unwrap();
        let board = TensorBoard::create(&folder).unwrap();
        let read_only = File::open(board.path()).unwrap();
        board.log.lock().file = Ok(BufWriter::with_capacity(0, read_only));
        board.record("train", Metric::CacheHit, Duration::ZERO);
        for _ in 0..2 {
            assert!(board.flush().unwrap_err().to_string().contains("events.out.tfevents"));
        }
    }
}
