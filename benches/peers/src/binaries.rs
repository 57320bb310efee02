//! All that comes before timing: building, fetching the model, and counting live bytes.

use crate::contender::{Binary, Contender};
use crate::options::Options;
use anyhow::{Context, Result, ensure};
use harness::Report;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const MODEL: &str = "all-MiniLM-L6-v2";
const MODEL_WORKLOAD: &str = "real/candle_minilm";

/// A library of workloads, and the package that links it with each allocator.
#[derive(Clone, Copy)]
struct Suite {
    library: &'static str,
    package: &'static str,
}

const SUITES: [Suite; 2] =
    [Suite { library: "workloads", package: "synthetic" }, Suite { library: "programs", package: "real" }];

pub struct Workload {
    pub name: String,
    pub has_limit: bool,
    /// The census run: its checksum is the right one, and it has the peak live bytes.
    pub census: Report,
    suite: Suite,
}

impl Workload {
    pub fn command(&self, contender: &Contender) -> Result<Command> {
        let mut command = self.suite.command(contender)?;
        command.arg(&self.name);
        Ok(command)
    }
}

/// The chosen workloads, ready to run.
pub fn prepare(options: &Options) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    for suite in SUITES.into_iter().filter(|suite| options.wants_suite(suite.package == "real")) {
        if options.build {
            suite.build("release", &options.contenders)?;
            suite.build("lto", &options.contenders)?;
        }
        for contender in &options.contenders {
            // The loader only warns of a library that it cannot preload, and glibc would be measured instead.
            let listing = suite.command(contender)?.output();
            let complaint = listing.with_context(|| format!("starting {}", contender.name))?.stderr;
            ensure!(complaint.is_empty(), "{}: {}", contender.name, String::from_utf8_lossy(&complaint));
        }
        let census = Census::new(suite.path("release", "census")?)?;
        for line in output(&mut Command::new(&census.binary))?.lines() {
            let (name, has_limit) = line.split_once(' ').map_or((line, false), |(name, _)| (name, true));
            if options.wants_workload(name) {
                if name == MODEL_WORKLOAD && env::var_os("MINILM_DIR").is_none() {
                    fetch_model()?;
                }
                workloads.push(Workload {
                    name: name.to_owned(),
                    has_limit,
                    census: census.of(name)?,
                    suite,
                });
            }
        }
    }
    ensure!(!workloads.is_empty(), "no workload has such a name");
    Ok(workloads)
}

impl Suite {
    fn path(self, profile: &str, allocator: &str) -> Result<PathBuf> {
        Ok(target_folder()?.join(profile).join(format!("{}-{allocator}", self.package)))
    }

    fn command(self, contender: &Contender) -> Result<Command> {
        let mut command = Command::new(match &contender.binary {
            Binary::Built { allocator, profile } => self.path(profile, allocator)?,
            Binary::Given(path) => path.clone(),
        });
        command.envs(contender.environment.iter().cloned());
        Ok(command)
    }

    fn build(self, wanted_profile: &str, contenders: &[Contender]) -> Result<()> {
        let mut binaries = BTreeSet::from_iter((wanted_profile == "release").then_some("census"));
        binaries.extend(contenders.iter().filter_map(|contender| match contender.binary {
            Binary::Built { allocator, profile } if profile == wanted_profile => Some(allocator),
            _ => None,
        }));
        if binaries.is_empty() {
            return Ok(());
        }
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
        cargo.args(["build", "--profile", wanted_profile, "-p", self.library, "-p", self.package]);
        cargo.arg("--target-dir").arg(target_folder()?);
        for binary in binaries {
            cargo.arg(format!("--bin={}-{binary}", self.package));
            if !matches!(binary, "census" | "glibc") {
                cargo.arg(format!("--features={}/{binary}", self.package));
            }
        }
        output(&mut cargo).map(drop)
    }
}

/// Runs of the counting binary, which are kept for as long as it stays the same.
struct Census {
    binary: PathBuf,
    folder: PathBuf,
}

impl Census {
    fn new(binary: PathBuf) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        hasher.write(&fs::read(&binary).with_context(|| format!("reading {}", binary.display()))?);
        let folder = target_folder()?.join(format!("census/{:016x}", hasher.finish()));
        fs::create_dir_all(&folder)?;
        Ok(Self { binary, folder })
    }

    fn of(&self, workload: &str) -> Result<Report> {
        let path = self.folder.join(workload.replace('/', "-"));
        if let Some(report) = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok()) {
            return Ok(report);
        }
        eprintln!("counting the live bytes of {workload}");
        let json = output(Command::new(&self.binary).arg(workload))?;
        fs::write(path, &json)?;
        Ok(serde_json::from_str(&json)?)
    }
}

fn fetch_model() -> Result<()> {
    for file in ["config.json", "model.safetensors"] {
        let path = target_folder()?.join(MODEL).join(file);
        if !path.exists() {
            let url = format!("https://huggingface.co/sentence-transformers/{MODEL}/resolve/main/{file}");
            let partial = path.with_extension("partial");
            output(
                Command::new("curl")
                    .args(["--fail", "--location", "--create-dirs", &url, "-o"])
                    .arg(&partial),
            )?;
            fs::rename(partial, path)?;
        }
    }
    Ok(())
}

/// The folder that cargo built this program in.
fn target_folder() -> Result<PathBuf> {
    env::current_exe()?
        .ancestors()
        .nth(2)
        .map(Path::to_owned)
        .context("this program is not in a target folder")
}

/// What a command prints, if it succeeds. Its errors go to ours.
pub fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("starting {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
