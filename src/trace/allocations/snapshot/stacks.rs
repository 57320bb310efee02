//! Finding the line to blame in a stack of Python and C++ frames.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::hash_map::Entry;
use hashbrown::{DefaultHashBuilder, HashMap};

use super::Site;
use super::pickle::Value;
use crate::trace::input::{self, Cause};

/// A name is cut to this many bytes, from its end.
const MAX_NAME_BYTES: usize = 1024;

/// A frame as the pickle has it. Each text comes with its handle.
pub(super) struct Frame<'a> {
    pub file: (Value, &'a str),
    pub function: (Value, &'a str),
    pub line: u64,
}

/// What is kept of a stack. The default is one with no Python frame.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Stack {
    /// The innermost line of the user's own code or, failing that, of the nearest to it.
    pub site: Option<SiteId>,
    pub activity: Activity,
    /// Stacks of the same Python lines have the same one.
    pub fingerprint: u64,
}

/// What a stack is doing with a model, by its functions' names.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Activity {
    #[default]
    Other,
    Running,
    Building,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct SiteId(u32);

/// Whose code a file is, the most telling first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    User,
    Library,
    PyTorch,
    Python,
}

impl Owner {
    /// `None` for what is not Python.
    fn of(file: &str) -> Option<Self> {
        let file = file.replace('\\', "/");
        let has = |parts: &[&str]| parts.iter().any(|part| file.contains(part));
        let is_installed = has(&["site-packages/", "dist-packages/"]);
        Some(match () {
            () if !file.ends_with(".py") && !file.starts_with('<') || file == "<invalid>" => return None,
            () if has(&["-packages/torch/", "/torch/nn/", "/torch/autograd/", "/torch/optim/"]) => {
                Self::PyTorch
            }
            () if has(&["/torchinductor_", "<eval_with_key>"]) => Self::PyTorch,
            () if has(&["/IPython/", "/ipykernel/", "/ipykernel_launcher", "/tornado/", "/traitlets/"]) => {
                Self::Python
            }
            () if is_installed => Self::Library,
            () if has(&["/lib/python", "/lib64/python", "/Lib/", "<frozen"]) => Self::Python,
            () => Self::User,
        })
    }
}

#[derive(Default)]
pub(super) struct Stacks {
    sites: Vec<(Site, Owner)>,
    /// By file, function and line. Some writers share no frames.
    ids: HashMap<(Value, Value, u64), SiteId>,
    /// By frame. One that is not Python has none.
    frames: HashMap<Value, Option<SiteId>>,
    /// By text, with its owner if it is a Python file.
    names: HashMap<Value, (Arc<str>, Option<Owner>)>,
    hasher: DefaultHashBuilder,
}

impl Stacks {
    pub(super) fn site(&self, id: Option<SiteId>) -> Option<Site> {
        id.map(|id| self.sites[id.0 as usize].0.clone())
    }

    /// `frames` run innermost first.
    pub(super) fn summarise<'a>(
        &mut self,
        frames: &[Value],
        read: impl Fn(Value) -> Result<Option<Frame<'a>>, Cause>,
    ) -> Result<Stack, Cause> {
        let (mut stack, mut best) = (Stack::default(), None);
        for &frame in frames {
            let id = match self.frames.get(&frame) {
                Some(&id) => id,
                None => self.add(frame, read(frame)?)?,
            };
            let Some(id) = id else { continue };
            let (site, owner) = &self.sites[id.0 as usize];
            if best.is_none_or(|best| *owner < best) {
                (stack.site, best) = (Some(id), Some(*owner));
            }
            match &*site.function {
                "forward" => stack.activity = Activity::Running,
                "__init__" | "_apply" | "from_pretrained" => stack.activity = Activity::Building,
                _ => {}
            }
            stack.fingerprint = self.hasher.hash_one((stack.fingerprint, id));
        }
        Ok(stack)
    }

    fn add(&mut self, handle: Value, frame: Option<Frame<'_>>) -> Result<Option<SiteId>, Cause> {
        let room = self.frames.try_reserve(1).and(self.ids.try_reserve(1)).and(self.names.try_reserve(2));
        room.map_err(input::no_memory)?;
        let mut id = None;
        if let Some(Frame { file, function, line }) = frame
            && let (path, Some(owner)) = self.name(file)
        {
            let site = Site { file: path, function: self.name(function).0, line };
            id = Some(match self.ids.entry((file.0, function.0, line)) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    input::push(&mut self.sites, (site, owner))?;
                    *new.insert(SiteId(self.sites.len() as u32 - 1))
                }
            });
        }
        self.frames.insert(handle, id);
        Ok(id)
    }

    fn name(&mut self, (handle, text): (Value, &str)) -> (Arc<str>, Option<Owner>) {
        let end = || &text[text.ceil_char_boundary(text.len().saturating_sub(MAX_NAME_BYTES))..];
        self.names.entry(handle).or_insert_with(|| (end().into(), Owner::of(text))).clone()
    }
}
