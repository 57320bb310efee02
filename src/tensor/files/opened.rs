//! The one way to open named tensors.

use super::content::{Bytes, Content};
use super::elements::{self, Array, Source};
use super::format::Format;
use super::listing::{Entry, Listing, Place};
use super::{invalid, shards};
use crate::tensor::host::HostBlock;
use crate::tensor::{AnyTensor, DType, DefaultMemory, Storage};
use crate::{Error, Result};
use allocator_api2::alloc::{Allocator, Layout};
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::ptr::NonNull;

/// Named tensors in a safetensors file, a sharded model, an `.npz` archive or a `.npy` file.
///
/// The content decides the format. Opening reads and checks the headers, and no tensor's data. Errors name
/// the file and the cause.
///
/// ```
/// use tensorheap::tensor::files::{Safetensors, save_safetensors};
/// use tensorheap::tensor::{DType, Tensor};
///
/// # let folder = tempfile::tempdir()?;
/// # let folder = folder.path();
/// let bias = Tensor::full(&[16], 0.5f32);
/// save_safetensors(folder.join("model.safetensors"), [("bias", bias)], &[("format", "pt")])?;
///
/// let model = Safetensors::open(folder)?;
/// assert_eq!((model.dtype("bias")?, model.shape("bias")?), (DType::F32, &[16][..]));
/// assert_eq!(model.get("bias")?.downcast::<f32>()?.sum(), 8.0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct Safetensors {
    listing: Listing,
    /// The entries' indices, sorted by their names.
    by_name: Vec<usize>,
}

impl Safetensors {
    /// Opens a file, an index of shards, or a model's folder. The files stay open, and tensors are copied out
    /// as they are asked for.
    ///
    /// # Errors
    /// [`Error::Format`] for another format, a header that is malformed or disagrees with the file's length,
    /// and a shard that is missing or named outside the index's folder; I/O errors.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::at(path.as_ref(), &Content::open)
    }

    /// As [`Self::open`], but maps the files. Tensors then point into a mapping, keep it alive, and are
    /// read-only.
    ///
    /// They are rarely 64-byte aligned: see [`AnyTensor::optimize`]. One that cannot be used as it lies, such
    /// as one that is not even aligned for its elements, is copied, and so is any from an `.npz`.
    ///
    /// # Safety
    /// Nobody may change or truncate the files while this, or any tensor from it, lives. Saving over one with
    /// this module is fine: that makes a new file.
    ///
    /// # Errors
    /// As for [`Self::open`].
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's contract.
        Self::at(path.as_ref(), &|path| unsafe { Content::map(path) })
    }

    /// As [`Self::open`], over the content of one file that is already in memory. The array of a `.npy` file
    /// is named `array`.
    pub fn from_bytes(content: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let content = Content::in_memory(content);
        let format = Format::of(&content)?;
        Self::new(Listing::of(content, format, "array")?)
    }

    fn at(path: &Path, open: shards::Open<'_>) -> Result<Self> {
        let path = match path.is_dir() {
            true => &shards::find_model(path).map_err(|error| error.in_file(path))?,
            false => path,
        };
        let listing = open(path).and_then(|content| match Format::of(&content)? {
            Format::Json => shards::list(&content, path.parent().unwrap_or(path), open),
            format => Listing::of(content, format, &path.file_stem().unwrap_or_default().to_string_lossy()),
        });
        listing.and_then(Self::new).map_err(|error| error.in_file(path))
    }

    fn new(listing: Listing) -> Result<Self> {
        let name = |&index: &usize| &listing.entries[index].name;
        let mut by_name: Vec<_> = (0..listing.entries.len()).collect();
        by_name.sort_unstable_by_key(name);
        match by_name.windows(2).find(|pair| name(&pair[0]) == name(&pair[1])) {
            Some(pair) => Err(invalid(format!("two tensors are named {:?}", name(&pair[0])))),
            None => Ok(Self { listing, by_name }),
        }
    }

    /// The tensors' names, in the order of their data. The array in `bias.npy` is `bias`, and any that were
    /// appended to it are `bias.1`, `bias.2` and so on.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.listing.entries.iter().map(|entry| &*entry.name)
    }

    /// The free-form metadata of the file, or of the index and all its shards.
    pub fn metadata(&self) -> BTreeMap<&str, &str> {
        self.listing.metadata.iter().map(|(key, value)| (&**key, &**value)).collect()
    }

    /// A tensor's shape, from its header.
    ///
    /// # Errors
    /// [`Error::NotFound`], or [`Error::Format`] for an array that no tensor can hold, such as one of strings.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        self.with(name, |_, array, _| Ok(&array.shape[..]))
    }

    /// A tensor's dtype, from its header. Fails as [`Self::shape`] does.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        self.with(name, |_, array, _| Ok(array.dtype))
    }

    /// A contiguous tensor: with no copy from a mapped file, and otherwise read into aligned storage.
    ///
    /// # Errors
    /// As for [`Self::shape`]; also for a damaged archive, I/O errors, and exhausted memory.
    pub fn get(&self, name: &str) -> Result<AnyTensor> {
        self.with(name, |content, array, place| Ok(lend(content, array, place)))?
            .map_or_else(|| self.get_in(name, DefaultMemory::default()), Ok)
    }

    /// As [`Self::get`], but always a copy, in `memory`.
    pub fn get_in<A: Allocator>(&self, name: &str, memory: A) -> Result<AnyTensor<A>> {
        self.with(name, |content, array, place| match place {
            Place::At(start) => elements::read(Source::At(content, *start), array, memory),
            Place::Member(member) => member.read(content, array, memory),
        })
    }

    /// Looks a tensor up for `work`, and adds its name and its file's to any error.
    fn with<'a, T>(
        &'a self,
        name: &str,
        work: impl FnOnce(&'a Content, &'a Array, &'a Place) -> Result<T>,
    ) -> Result<T> {
        let entries = &self.listing.entries;
        let found = self.by_name.binary_search_by_key(&name, |&index| &entries[index].name);
        let found = found.map_err(|_| Error::NotFound(name.to_owned()))?;
        let Entry { content, stored, .. } = &entries[self.by_name[found]];
        let outcome =
            stored.as_ref().map_err(Error::clone).and_then(|(array, place)| work(content, array, place));
        outcome.map_err(|mut error| {
            if let Error::Format { cause, .. } = &mut error {
                *cause = format!("tensor {name:?}: {cause}");
            }
            content.blame(error)
        })
    }
}

/// A tensor over a mapping's own bytes, if they can be used as they lie. Other memory is never lent: a budget
/// would count the tensor, and not all that it keeps alive.
fn lend(content: &Content, array: &Array, place: &Place) -> Option<AnyTensor> {
    let (Bytes::Mapped(mapping), &Place::At(start)) = (&content.bytes, place) else { return None };
    let data = content.slice(start, array.bytes().ok()?).filter(|data| array.is_usable_as(data))?;
    let geometry = array.geometry().ok()?;
    let block = HostBlock { start: NonNull::from(data).cast(), layout: Layout::for_value(data) };
    // SAFETY: the bytes are the mapping's, and whoever mapped the file promised that it stays as it is.
    let storage = unsafe { Storage::lent(block, DefaultMemory::default(), mapping.clone()) };
    Some(AnyTensor { storage, geometry, dtype: array.dtype })
}

impl fmt::Debug for Safetensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Safetensors").field("names", &Vec::from_iter(self.names())).finish_non_exhaustive()
    }
}
