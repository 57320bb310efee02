//! The command line, and the text that it names.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::{Parser, value_parser};

use crate::model::CONTEXT;

/// Text beyond this is not read: a run sees far less.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Trains a deep residual network to predict the next byte of a text, without and with a memory budget.
#[derive(Parser)]
pub struct Arguments {
    /// Text to learn from, of which the first 64 MiB are read [default: this project's README and docs]
    files: Vec<PathBuf>,
    /// A share of the unlimited run's peak, such as 30%, or a size, such as 12MiB
    #[arg(long, default_value = "30%", value_parser = Limit::parse)]
    pub budget: Limit,
    /// Weight updates in each run
    #[arg(long, default_value_t = 80, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub steps: u32,
    /// Samples in each micro-batch
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u16).range(1..))]
    pub batch_size: u16,
}

impl Arguments {
    pub fn read_text(&self) -> Result<Vec<u8>, String> {
        let mut text = Vec::new();
        for path in if self.files.is_empty() { own_docs()? } else { self.files.clone() } {
            let room = (MAX_TEXT_BYTES - text.len()) as u64;
            let read = File::open(&path).and_then(|file| file.take(room).read_to_end(&mut text));
            read.map_err(|error| format!("{}: {error}", path.display()))?;
        }
        if text.len() <= CONTEXT {
            return Err(format!("the text has {} bytes, and needs more than {CONTEXT}", text.len()));
        }
        Ok(text)
    }
}

fn own_docs() -> Result<Vec<PathBuf>, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = root.join("docs");
    let mut files: Vec<_> = fs::read_dir(&docs)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>())
        .map_err(|error| format!("{}: {error}; name a text file to learn from", docs.display()))?;
    files.push(root.join("README.md"));
    files.retain(|file| file.is_file() && file.extension().is_some_and(|extension| extension == "md"));
    files.sort();
    Ok(files)
}

#[derive(Clone, Copy)]
pub enum Limit {
    Share(f64),
    Bytes(usize),
}

impl Limit {
    pub fn bytes(self, unlimited_peak_bytes: usize) -> usize {
        match self {
            Self::Share(share) => (share * unlimited_peak_bytes as f64) as usize,
            Self::Bytes(bytes) => bytes,
        }
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str = "expected a share such as 30%, or a size such as 12MiB";
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number: f64 = text[..text.len() - unit.len()].parse().map_err(|_| EXPECTED)?;
        let unit_bytes: u32 = match unit.trim().to_ascii_lowercase().as_str() {
            "%" => return Ok(Self::Share(number / 100.0)),
            "" | "b" if number.fract() == 0.0 => 1,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "k" | "kib" => 1 << 10,
            "m" | "mib" => 1 << 20,
            "g" | "gib" => 1 << 30,
            _ => return Err(EXPECTED),
        };
        Ok(Self::Bytes((number * f64::from(unit_bytes)) as usize))
    }
}
