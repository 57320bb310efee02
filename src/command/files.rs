//! Where the trace comes from, and where the report and the picture go.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, StdoutLock, Write};
use std::path::{Path, PathBuf};

use crate::trace::{Plain, Plot};
use crate::{Error, Result};

use super::Common;
use super::report::progress;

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

    /// What is reported on in place of a file.
    pub fn named(name: &str) -> Self {
        Self(Some(name.into()))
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
        attempt().map_err(|error| error.in_file(self.path()))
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

/// Standard output. Once its reader, such as `head`, has seen enough, the rest is dropped, so that the
/// picture is still drawn and the exit code still tells the outcome.
pub struct Output(Option<StdoutLock<'static>>);

impl Output {
    pub fn new() -> Self {
        Self(Some(io::stdout().lock()))
    }

    fn unless_closed(&mut self, action: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        match self.0.as_mut().map_or(Ok(()), |stdout| action(stdout)) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.0 = None,
            result => return result,
        }
        Ok(())
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.unless_closed(|stdout| stdout.write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.unless_closed(|stdout| stdout.flush())
    }
}

/// Refuses a name that promises another kind of picture.
pub fn plot_path(path: PathBuf) -> Result<PathBuf, &'static str> {
    let ending = path.extension().unwrap_or_default();
    if ["png", "jpg", "jpeg", "gif", "webp", "pdf"].iter().any(|other| ending.eq_ignore_ascii_case(other)) {
        return Err("the picture is an SVG file; give it a name that ends in .svg");
    }
    Ok(path)
}

pub fn save_plot(path: &Path, plot: &Plot) -> Result<()> {
    fs::write(path, plot.to_string()).map_err(|error| Error::from(error).in_file(path))
}
