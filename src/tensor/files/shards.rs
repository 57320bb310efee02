//! A model as it is downloaded: a folder, perhaps with an index that says which shard holds each tensor.

use super::content::{Content, read_up_to};
use super::format::{BYTE_ORDER_MARK, Format};
use super::invalid;
use super::listing::Listing;
use super::safetensors::MAX_HEADER_BYTES;
use crate::{Error, Result};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

/// What a model is called in its folder, the likeliest first. The first two are in transformers' order.
const MODEL_NAMES: [&str; 6] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "*.index.json",
    "*.npz",
];
/// An index's metadata that only counts what the shards hold.
const TOTALS: [&str; 2] = ["total_size", "total_parameters"];
/// How many of a folder's files an error shows.
const SHOWN: usize = 8;

/// Opens or maps a file.
pub(super) type Open<'a> = &'a dyn Fn(&Path) -> Result<Content>;

/// The file to open for `folder`.
pub(super) fn find_model(folder: &Path) -> Result<PathBuf> {
    let mut files = BTreeSet::new();
    for entry in folder.read_dir()? {
        // Hidden files include the `._` twins that macOS leaves on other file systems.
        files.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
    }
    for pattern in MODEL_NAMES {
        let fits =
            |name: &&String| pattern.strip_prefix('*').map_or(*name == pattern, |end| name.ends_with(end));
        return match Vec::from_iter(files.iter().filter(fits).take(SHOWN))[..] {
            [] => continue,
            ref all @ [shard, ..] if all.iter().all(|name| is_one_of_several(name)) => {
                Err(invalid(format!("the folder has the shard {shard:?}, but no index named *.index.json")))
            }
            [model] => Ok(folder.join(model)),
            ref several => Err(invalid(format!("the folder has several models; open one of {several:?}"))),
        };
    }
    let shown = Vec::from_iter(files.iter().take(SHOWN));
    Err(invalid(format!("the folder has no safetensors, index of shards or .npz among its files: {shown:?}")))
}

/// Whether the name is like `model-00001-of-00002.safetensors`.
fn is_one_of_several(name: &str) -> bool {
    let count = name.rsplit_once("-of-").and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
    count.is_some_and(|count| count > 1)
}

/// All that the shards of `index` hold. Where two of them hold one name, the index decides.
pub(super) fn list(index: &Content, folder: &Path, open: Open<'_>) -> Result<Listing> {
    let index = parse(index)?;
    let Some(weight_map) = index["weight_map"].as_object() else {
        return Err(invalid("this is JSON, but no index of shards: it has no \"weight_map\""));
    };
    let mut shards = BTreeMap::<_, BTreeSet<&str>>::new();
    for (name, shard) in weight_map {
        let Some(shard) = shard.as_str().and_then(inside_folder) else {
            return Err(invalid(format!(
                "the shard of {name:?} is {shard}, not a file inside the index's folder"
            )));
        };
        shards.entry(shard).or_default().insert(name);
    }
    let mut whole = Listing::default();
    for (key, value) in index["metadata"].as_object().into_iter().flatten() {
        if value.is_string() || !TOTALS.contains(&&**key) {
            whole
                .metadata
                .insert(key.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        }
    }
    for (shard, mut names) in shards {
        let path = folder.join(&shard);
        let listing = open(&path).and_then(|content| {
            let format = Format::of(&content)?;
            Listing::of(content, format, names.first().unwrap_or(&""))
        });
        let Listing { entries, metadata } = listing.map_err(|error| match error {
            Error::Io { source, .. } if source.kind() == ErrorKind::NotFound => {
                invalid(format!("the shard {shard:?} is missing"))
            }
            error => error.in_file(&path),
        })?;
        let entries = entries.into_iter();
        whole
            .entries
            .extend(entries.filter(|one| names.remove(&*one.name) || !weight_map.contains_key(&one.name)));
        if let Some(name) = names.first() {
            return Err(invalid(format!("the shard {shard:?} lacks the tensor {name:?}")));
        }
        for (key, value) in metadata {
            let differs = whole.metadata.get(&key).is_some_and(|earlier| *earlier != value);
            whole.metadata.insert(if differs { format!("{}:{key}", shard.display()) } else { key }, value);
        }
    }
    Ok(whole)
}

fn parse(index: &Content) -> Result<Value> {
    if index.len > MAX_HEADER_BYTES {
        return Err(invalid(format!("this is JSON above the limit for an index, {MAX_HEADER_BYTES} bytes")));
    }
    let text = read_up_to(index.reader(0), index.len)?;
    serde_json::from_slice(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text))
        .map_err(|error| invalid(format!("bad JSON for an index of shards: {error}")))
}

/// Judges the name alone: in a model hub's cache, every shard is a link that leads out of the folder.
fn inside_folder(shard: &str) -> Option<PathBuf> {
    let parts = Path::new(shard).components().filter(|part| *part != Component::CurDir);
    let path: Option<PathBuf> =
        parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect();
    path.filter(|path| path.file_name().is_some())
}
