//! Builds the workloads with each allocator, runs them interleaved, and reports.

mod binaries;
mod chart;
mod contender;
mod measure;
mod options;
mod results;
mod tables;

use anyhow::{Context, Result, ensure};
use options::{Command, Options};
use results::Results;

fn main() -> Result<()> {
    let options = Options::from_command_line()?;
    let (results, failures) = match &options.command {
        Command::Build => return binaries::prepare(&options).map(drop),
        Command::Run => measure::run(&options, &binaries::prepare(&options)?)?,
        Command::Report(path) => (Results::read(path)?, 0),
    };
    let results = results.filtered(&options);
    print!("{}", tables::all(&results, &options.subject));
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::svg(&results)?).with_context(|| format!("writing {}", path.display()))?;
    }
    ensure!(failures == 0, "{failures} runs failed, and are missing from the tables");
    Ok(())
}
