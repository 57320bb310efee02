//! Gathers tensors from any files that can be opened, into one safetensors file or a folder of `.npy` files.
//!
//! ```text
//! cargo run --features files --example convert_tensors -- weight.npy bias.npy layer.safetensors
//! cargo run --features files --example convert_tensors -- layer.safetensors folder
//! ```
//!
//! A folder also gets an index, with the metadata and the tensors' exact names, so that it converts back whole.

use serde_json::json;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf, is_separator};
use std::process::ExitCode;
use tensorheap::tensor::files::{Safetensors, save_npy, save_safetensors};
use tensorheap::{Error, Result};

const INDEX: &str = "tensors.index.json";

/// Which input holds each tensor.
type Tensors<'a> = BTreeMap<&'a str, &'a Safetensors>;
type Metadata<'a> = BTreeMap<String, &'a str>;

fn main() -> ExitCode {
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let Some((output, inputs @ [_, ..])) = paths.split_last() else {
        eprintln!("usage: convert_tensors INPUT... (OUTPUT.safetensors | OUTPUT.sft | FOLDER/)");
        return ExitCode::from(2);
    };
    let outcome = convert(inputs, output).inspect_err(|error| eprintln!("error: {error}"));
    ExitCode::from(u8::from(outcome.is_err()))
}

fn convert(inputs: &[PathBuf], output: &Path) -> Result<()> {
    // SAFETY: nobody rewrites the inputs meanwhile. Saving over one is fine.
    let opened = inputs.iter().map(|input| unsafe { Safetensors::map(input) }).collect::<Result<Vec<_>>>()?;
    let (mut tensors, mut metadata) = (Tensors::new(), Metadata::new());
    for (input, file) in inputs.iter().zip(&opened) {
        if let Some(name) = file.names().find(|name| tensors.insert(name, file).is_some()) {
            return Err(Error::other(format!("{}: an earlier input also has {name:?}", input.display())));
        }
        for (key, value) in file.metadata() {
            let differs = metadata.get(key).is_some_and(|earlier| *earlier != value);
            metadata
                .insert(if differs { format!("{}:{key}", input.display()) } else { key.to_owned() }, value);
        }
    }
    let is_folder = output.is_dir() || output.to_string_lossy().ends_with(is_separator);
    match output.extension().filter(|_| !is_folder) {
        None => export(&tensors, &metadata, output).map_err(|error| error.in_file(output)),
        Some(ending) if ending.eq_ignore_ascii_case("safetensors") || ending.eq_ignore_ascii_case("sft") => {
            let tensors = tensors.iter().map(|(name, file)| Ok((name, file.get(name)?)));
            let metadata: Vec<_> = metadata.iter().map(|(key, value)| (&**key, *value)).collect();
            save_safetensors(output, tensors.collect::<Result<Vec<_>>>()?, &metadata)
        }
        Some(_) => {
            Err(Error::other(format!("{output:?} must end in .safetensors or .sft, or in / for a folder")))
        }
    }
}

/// Writes everything into a hidden draft first, so that a failure to write leaves `folder` as it was.
fn export(tensors: &Tensors<'_>, metadata: &Metadata<'_>, folder: &Path) -> Result<()> {
    let (folder, exists) = (std::path::absolute(folder)?, folder.exists());
    let home = if exists { &folder } else { folder.parent().unwrap_or(&folder) };
    let draft = home.join(format!(".{}.draft", folder.file_name().unwrap_or_default().display()));
    fs::create_dir_all(&draft)?;
    // A killed export's draft is taken over, and a running one's is not.
    let index = File::options().write(true).create(true).truncate(false).open(draft.join(INDEX))?;
    if let Err(fs::TryLockError::WouldBlock) = index.try_lock() {
        return Err(Error::other(format!("{}: another export is writing it", folder.display())));
    }
    let moved = write_draft(tensors, metadata, &draft, index).and_then(|files| match exists {
        true => move_in(&files, &draft, &folder),
        false => Ok(fs::rename(&draft, &folder)?),
    });
    _ = fs::remove_dir_all(&draft);
    moved.and_then(|()| sync_folder(home))
}

/// The folder has no index while its files are a mix of old and new, so it does not open if this is cut short.
fn move_in(files: &[String], draft: &Path, folder: &Path) -> Result<()> {
    if folder.join(INDEX).exists() {
        fs::remove_file(folder.join(INDEX))?;
        sync_folder(folder)?;
    }
    files.iter().try_for_each(|file| fs::rename(draft.join(file), folder.join(file)))?;
    sync_folder(folder)?;
    Ok(fs::rename(draft.join(INDEX), folder.join(INDEX))?)
}

/// Returns the names of the tensors' files.
fn write_draft(
    tensors: &Tensors<'_>,
    metadata: &Metadata<'_>,
    draft: &Path,
    mut index: File,
) -> Result<Vec<String>> {
    for stale in draft.read_dir()?.flatten().filter(|entry| entry.file_name() != INDEX) {
        fs::remove_file(stale.path())?;
    }
    let (mut taken, mut files) = (HashSet::new(), BTreeMap::new());
    for (name, input) in tensors {
        let file = file_name(name, &mut taken);
        save_npy(draft.join(&file), &input.get(name)?)
            .map_err(|error| Error::other(format!("tensor {name:?}: {error}")))?;
        files.insert(name, file);
    }
    index.set_len(0)?;
    index.write_all(format!("{:#}\n", json!({ "metadata": metadata, "weight_map": files })).as_bytes())?;
    index.sync_all()?;
    sync_folder(draft)?;
    Ok(files.into_values().collect())
}

/// A name that any file system takes, that stays in its folder, and that differs from those `taken` by more
/// than its case.
fn file_name(tensor: &str, taken: &mut HashSet<String>) -> String {
    let plain =
        |letter: char| if letter.is_ascii_alphanumeric() || ".-".contains(letter) { letter } else { '_' };
    let mut stem: String = tensor.chars().map(plain).take(200).collect();
    // A leading dot hides a file, and the other words are Windows's devices.
    let word =
        stem.split('.').next().unwrap_or_default().trim_end_matches(|letter: char| letter.is_ascii_digit());
    if stem.is_empty()
        || stem.starts_with('.')
        || ["con", "prn", "aux", "nul", "com", "lpt"].contains(&&*word.to_lowercase())
    {
        stem.insert(0, '_');
    }
    if !taken.insert(stem.to_lowercase()) {
        stem = format!("{stem}~{}", taken.len());
        taken.insert(stem.to_lowercase());
    }
    stem + ".npy"
}

fn sync_folder(folder: &Path) -> Result<()> {
    if cfg!(unix) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}
