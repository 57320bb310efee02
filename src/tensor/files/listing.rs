//! What a file holds and where, whatever its format.

use super::content::Content;
use super::elements::Array;
use super::format::Format;
use super::{invalid, npy, npz, safetensors};
use crate::Result;
use crate::sync::Arc;
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Listing {
    /// In the order of their data.
    pub(super) entries: Vec<Entry>,
    pub(super) metadata: BTreeMap<String, String>,
}

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) content: Arc<Content>,
    /// An array that no tensor can hold is still listed, and does not keep the others from being read.
    pub(super) stored: Result<(Array, Place)>,
}

/// Where an array's elements are.
pub(super) enum Place {
    At(u64),
    Member(npz::Member),
}

/// One file's arrays by name, as the formats list them.
pub(super) type Arrays = Vec<(String, Result<(Array, Place)>)>;

impl Listing {
    /// Reads the headers of one file. If its format has no names, its first array is called `name`.
    pub(super) fn of(content: Content, format: Format, name: &str) -> Result<Self> {
        let (arrays, metadata) = match format {
            Format::Safetensors => safetensors::list(&content)?,
            Format::Npy => (npy::list(&content, name)?, BTreeMap::new()),
            Format::Zip => (npz::list(&content)?, BTreeMap::new()),
            Format::Json => {
                return Err(invalid("this is JSON, such as an index of shards, and holds no tensors"));
            }
        };
        let content = Arc::new(content);
        let entries =
            arrays.into_iter().map(|(name, stored)| Entry { name, content: content.clone(), stored });
        Ok(Self { entries: entries.collect(), metadata })
    }
}
