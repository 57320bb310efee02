//! Where the trace comes from, and where the picture goes.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use tensorheap::trace::{Plain, Plot};
use tensorheap::{Error, Result};

use crate::Common;
use crate::report::progress;

/// A trace file, or standard input.
pub struct Source(Option<PathBuf>);

impl Source {
    pub fn new(options: &Common) -> Result<Self> {
        let refuse = |why: &str| Err(Error::InvalidArgument(why.into()));
        let real = |path: &Option<PathBuf>| path.as_ref()?.canonicalize().ok();
        if options.trace.is_none() && io::stdin().is_terminal() {
            return refuse("name a trace file, or pipe one in; --help says more");
        }
        if real(&options.trace).is_some_and(|trace| Some(trace) == real(&options.plot)) {
            return refuse("--plot would overwrite the trace");
        }
        Ok(Self(options.trace.clone().filter(|path| path != Path::new("-"))))
    }

    /// Runs a reader on the text, with a progress bar, and names the source in any error.
    pub fn read<T>(&self, read: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
        let attempt = || {
            let (text, len): (Box<dyn Read>, _) = match &self.0 {
                Some(path) => {
                    let file = File::open(path)?;
                    let len = Some(file.metadata()?.len()).filter(|&len| len > 0);
                    (Box::new(file), len)
                }
                None => (Box::new(io::stdin().lock()), None),
            };
            read(&mut progress("reading", len).wrap_read(text))
        };
        attempt().map_err(|error| in_file(error, self.path()))
    }

    /// The name without its folder.
    pub fn title(&self) -> String {
        self.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn path(&self) -> &Path {
        self.0.as_deref().unwrap_or(Path::new("<stdin>"))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Plain(&self.path().to_string_lossy()).fmt(f)
    }
}

pub fn save_plot(path: &Path, plot: &Plot) -> Result<()> {
    fs::write(path, plot.to_string()).map_err(|error| in_file(error.into(), path))
}

fn in_file(mut error: Error, file: &Path) -> Error {
    if let Error::Format { path, .. } | Error::Io { path, .. } = &mut error {
        *path = Some(file.into());
    }
    error
}
