//! Timings as a TensorBoard event file: TFRecords that each hold a protobuf `Event`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{fmt, process};

use super::{Metric, Observer};
use crate::sync::Lock;
use crate::{Error, Result};

/// How stale the file may be while values keep coming: a livelier dashboard against more writes.
const FLUSH_EVERY: Duration = Duration::from_secs(2);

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
        let start = |file| {
            let mut file = BufWriter::new(file);
            write_record(&mut file, &version_event(now))?;
            file.flush().map(|()| file)
        };
        let file =
            File::create_new(&path).and_then(start).map_err(|error| Error::from(error).in_file(&path))?;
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
        let event = scalar_event(now, *step, &tag, duration.as_secs_f32());
        *step += 1;
        log.attempt(|file| write_record(file, &event));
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

/// A TFRecord: the length and then the content, each followed by its masked CRC-32C.
fn write_record(file: &mut impl Write, content: &[u8]) -> io::Result<()> {
    static CRC32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    for part in [&(content.len() as u64).to_le_bytes(), content] {
        let masked = CRC32C.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8);
        file.write_all(part)?;
        file.write_all(&masked.to_le_bytes())?;
    }
    Ok(())
}

/// `Event { wall_time = 1, file_version = 3 }`
fn version_event(now: Duration) -> Vec<u8> {
    Message::default().double(1, now.as_secs_f64()).bytes(3, b"brain.Event:2").0
}

/// `Event { wall_time = 1, step = 2, summary = 5 { value = 1 { tag = 1, simple_value = 2 } } }`
fn scalar_event(now: Duration, step: u64, tag: &str, scalar: f32) -> Vec<u8> {
    let value = Message::default().bytes(1, tag.as_bytes()).float(2, scalar);
    let summary = Message::default().bytes(1, &value.0);
    Message::default().double(1, now.as_secs_f64()).integer(2, step).bytes(5, &summary.0).0
}

/// A protobuf message. Each field starts with its number and, in the low three bits, its wire type.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn double(self, field: u64, value: f64) -> Self {
        self.varint(field << 3 | 1).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u64, value: &[u8]) -> Self {
        self.varint(field << 3 | 2).varint(value.len() as u64).raw(value)
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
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
