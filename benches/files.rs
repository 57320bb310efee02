//! Reading files from the page cache, in turns with the safetensors crate and with numpy.
//!
//! `cargo bench --features files --bench files`, with a `python` that has numpy.

use safetensors::SafeTensors;
use std::fs::File;
use std::hint::black_box;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use tensorheap::TensorHeap;
use tensorheap::tensor::files::{Safetensors, save_safetensors};
use tensorheap::tensor::{AnyTensor, Tensor};

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

const ROUNDS: usize = 11;

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    let _kept = black_box(work());
    start.elapsed().as_secs_f64()
}

/// Prints each contender's median. With a `cold` heap, every page is new, as when a program starts.
fn race(name: &str, cold: bool, contenders: &[&str], mut time: impl FnMut(usize) -> f64) {
    let mut times = vec![Vec::new(); contenders.len()];
    for turn in (0..contenders.len()).cycle().take(ROUNDS * contenders.len()) {
        if cold {
            tensorheap::trim();
        }
        times[turn].push(time(turn));
    }
    print!("{name:<32}");
    for (contender, times) in contenders.iter().zip(&mut times) {
        times.sort_by(f64::total_cmp);
        print!(" {contender} {:.3} ms;", 1e3 * times[ROUNDS / 2]);
    }
    println!();
}

fn all(file: tensorheap::Result<Safetensors>) -> Vec<AnyTensor> {
    let file = file.unwrap();
    file.names().map(|name| file.get(name).unwrap()).collect()
}

fn with_their_crate<T>(path: &Path, take: impl Fn(&[u8]) -> T) -> Vec<T> {
    // SAFETY: nothing else knows of this file.
    let mapping = unsafe { memmap2::Mmap::map(&File::open(path).unwrap()) }.unwrap();
    SafeTensors::deserialize(&mapping).unwrap().iter().map(|(_, view)| take(view.data())).collect()
}

fn against_safetensors(path: &Path) {
    for (size, len) in [("16 KiB", 1 << 6), ("256 MiB", 1 << 20)] {
        let layer = Tensor::full(&[len], 1.0f32);
        save_safetensors(path, (0..64).map(|index| (format!("layer.{index}"), &layer)), &[]).unwrap();
        let contenders = ["tensorheap", "safetensors"];
        for (heap, cold) in [("cold", true), ("warm", false)] {
            race(&format!("copy {size}, {heap} heap"), cold, &contenders, |turn| match turn {
                0 => seconds(|| all(Safetensors::open(path))),
                _ => seconds(|| with_their_crate(path, <[u8]>::to_vec)),
            });
        }
        race(&format!("map {size}"), false, &contenders, |turn| match turn {
            // SAFETY: nothing else knows of this file.
            0 => seconds(|| drop(all(unsafe { Safetensors::map(path) }))),
            _ => seconds(|| with_their_crate(path, <[u8]>::len)),
        });
    }
}

fn against_numpy(folder: &Path) {
    let mut python = Command::new("python");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/files.py")).arg(folder);
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("no `python`");
    let mut answers = BufReader::new(python.stdout.take().unwrap()).lines().map(Result::unwrap);
    answers.next().expect("python failed");
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        race(&name, true, &["tensorheap", "numpy", "numpy, to native C order"], |turn| {
            let Some(mode) = [None, Some("load"), Some("convert")][turn] else {
                return seconds(|| all(Safetensors::open(entry.path())));
            };
            writeln!(python.stdin.as_ref().unwrap(), "{mode} {name}").unwrap();
            answers.next().unwrap().parse().unwrap()
        });
    }
    python.wait().unwrap();
}

fn main() {
    against_safetensors(&tempfile::NamedTempFile::new().unwrap().into_temp_path());
    against_numpy(tempfile::tempdir().unwrap().path());
}
