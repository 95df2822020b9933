//! The commands `inspect`, `verify` and `diff`, which read device code and change nothing in it.
//!
//! Each command parses its arguments here or in `list`, calls `tools::inspect`, and prints the result as text or JSON.
//! A *verdict* is the outcome of `verify` for one input. A *breach* is a change that breaks a rule of `diff --fail-on`.

mod answers;
mod changes;
mod list;
mod listing;
mod verdict;

use std::path::PathBuf;

use serde::Serialize;

use super::{
    output::{self, fail_with},
    table::counted,
    wording,
};
use crate::{
    base::{Diagnostic, Error, ErrorKind, Result},
    tools::inspect::{self, Checks, CompareOptions, Comparison, GateRule},
};

#[derive(clap::Subcommand)]
pub(super) enum InspectCommand {
    /// List the device code in objects, archives, programs, containers, images, wheels and folders
    Inspect(list::InspectArguments),
    /// Check that a file's device code is sound, registered and complete, and that it runs on a GPU
    Verify(VerifyArguments),
    /// Show the targets, sizes and kernel resources that differ between two files
    Diff(DiffArguments),
}

#[derive(clap::Args)]
pub(super) struct VerifyArguments {
    /// The files, wheels or folders to check
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Check that the code runs on this GPU or family, such as sm_90, 8.6, h100, ampere or gfx90a:xnack+
    #[arg(long = "gpu", value_name = "GPU")]
    gpus: Vec<String>,
    /// Check that this NVIDIA driver or ROCm can load the code, such as 550.54, cuda-12.4 or rocm-6.3
    #[arg(long = "driver", value_name = "VERSION", value_delimiter = ',')]
    drivers: Vec<String>,
    /// Only warn if some kernels lack code for a GPU, as in a library that picks its kernels at run time
    #[arg(long)]
    partial: bool,
    /// Print the verdicts as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct DiffArguments {
    /// The earlier file, wheel or folder
    before: PathBuf,
    /// The later one
    after: PathBuf,
    /// Exit with status 1 if the device code differs, and not only its compression
    #[arg(long)]
    exit_code: bool,
    /// Print only what breaks these rules, and fail if anything does: lost-target, lost-kernel, lost-gpu,
    /// growth=PERCENT, registers, spills, stack
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    fail_on: Vec<GateRule>,
    /// Compare only the code that serves this target: an ID, a product, a family or a glob
    #[arg(short, long = "target", visible_aliases = ["arch", "gpu"], value_name = "TARGET")]
    targets: Vec<String>,
    /// Show this many of the changed kernels, those whose size changed most
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    /// Show every changed kernel, and every breach of a rule
    #[arg(short, long, conflicts_with = "top")]
    all: bool,
    /// Print the changes as JSON
    #[arg(long)]
    json: bool,
}

impl InspectCommand {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Inspect(command) => command.run(),
            Self::Verify(command) => command.run(),
            Self::Diff(command) => command.run(),
        }
    }
}

impl VerifyArguments {
    fn run(self) -> Result<()> {
        let checks = self.gpus.iter().fold(Checks::default().partial(self.partial), Checks::gpu);
        let checks = self.drivers.iter().fold(checks, Checks::driver);
        let mut verdicts = Vec::new();
        let mut problems = Vec::new();
        for path in &self.files {
            let mut verdict = inspect::verify_any(path, &checks)?;
            wording::reword_diagnostics(&mut verdict.problems);
            wording::reword_diagnostics(&mut verdict.warnings);
            let as_error = |problem: &Diagnostic| Error::from_diagnostic(ErrorKind::Check, problem.clone());
            problems.extend(verdict.problems.iter().map(as_error));
            if !self.json {
                output::print(verdict::VerdictSummary(&verdict))?;
            }
            verdict.warnings.iter().for_each(output::warning);
            verdicts.push(VerdictJson { passed: verdict.passed(), verdict });
        }
        if self.json {
            output::json(JsonFiles { files: verdicts })?;
        }
        fail_with(problems)
    }
}

impl DiffArguments {
    fn run(self) -> Result<()> {
        let before = self.before.display();
        let after = self.after.display();
        let options = CompareOptions { targets: self.targets, rules: self.fail_on };
        let Comparison { difference, breaches } = inspect::compare(&self.before, &self.after, &options)?;
        let has_rules = !options.rules.is_empty();
        let top = if self.all { usize::MAX } else { self.top };
        match (has_rules, self.json) {
            (false, true) => output::json(&difference),
            (false, false) => output::print(changes::DifferenceText(&difference, top)),
            (true, true) => output::json(serde_json::json!({ "breaches": breaches })),
            (true, false) => output::print(changes::Breaches { all: &breaches, shows_each: self.all }),
        }?;
        if !breaches.is_empty() {
            let count = counted(breaches.len(), "change");
            return Err(Error::new(ErrorKind::Check, format!("from {before} to {after}, {count} broke a rule")));
        } else if self.exit_code && difference.changed.iter().any(|change| !change.same_code) {
            return Err(Error::new(ErrorKind::Check, format!("the device code of {before} and {after} differs")));
        }
        Ok(())
    }
}

/// The JSON document of a command that reports on several files.
#[derive(Serialize)]
struct JsonFiles<T> {
    files: Vec<T>,
}

/// A verdict as it is printed in JSON, with its outcome spelled out.
#[derive(Serialize)]
struct VerdictJson {
    passed: bool,
    #[serde(flatten)]
    verdict: inspect::Verdict,
}
