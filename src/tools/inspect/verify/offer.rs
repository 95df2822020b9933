//! Records which GPUs one or more files serve, and explains why another GPU is not served.
//!
//! A file *serves* a GPU that can load its code. `verify` makes a [`GpuOffer`] for each file, and adds them up to judge
//! an archive or package. A GPU's name leaves its settings and driver open, so the default ones are *assumed*.
//! `Fit::Compiled` is the least that counts as serving here: code that the driver compiles at load, such as PTX.

use std::collections::{BTreeMap, BTreeSet};

use super::coverage::CheckedGpu;
use crate::{
    base::{Diagnostic, ImageFormat, Phrase, Target, text},
    format::container::ImageLabel,
    tools::loading::{ChosenGpu, Fit, ServiceToGpu, Standing},
};

/// The device code that some files offer to the GPUs that were asked about.
#[derive(Default)]
pub(super) struct GpuOffer {
    /// The target and format of each image in the files.
    pub(super) labels: BTreeSet<ImageLabel>,
    /// A summary of what each GPU gets.
    services: BTreeMap<Target, ServiceToGpu>,
    /// The GPUs that are sure to get code.
    pub(super) served: BTreeSet<Target>,
    /// The GPUs that are served only with another setting or driver than the assumed one.
    pub(super) perhaps_served: BTreeSet<Target>,
    /// Whether nvcc made any of the files, so that advice should name its options.
    pub(super) is_from_nvcc: bool,
    /// Whether some code could not be read. That code might have served a GPU.
    pub(super) is_incomplete: bool,
}

impl GpuOffer {
    pub(super) fn add(&mut self, other: &Self) {
        self.labels.extend(other.labels.iter().cloned());
        other.services.iter().for_each(|(gpu, &service)| self.add_service(gpu, service));
        self.served.extend(other.served.iter().cloned());
        self.perhaps_served.extend(other.perhaps_served.iter().cloned());
        self.is_from_nvcc |= other.is_from_nvcc;
        self.is_incomplete |= other.is_incomplete;
    }

    pub(super) fn add_service(&mut self, gpu: &Target, service: ServiceToGpu) {
        self.services.entry(gpu.clone()).and_modify(|known| *known = known.or(service)).or_insert(service);
    }

    /// Returns what a library says about whether its package runs on the GPU, or `None` if it says nothing either way.
    pub(super) fn standing(&self, gpu: &CheckedGpu) -> Option<Standing> {
        let standing = self.services.get(gpu.target())?.standing(Fit::Compiled)?;
        (standing == Standing::Serves || !self.is_incomplete).then_some(standing)
    }

    /// Whether there is device code for any GPU, or was before the files were pruned.
    pub(super) fn has_device_code(&self) -> bool {
        !self.labels.is_empty() || self.services.values().any(|service| service.standing(Fit::Compiled).is_some())
    }

    /// Whether the files are known not to serve the GPU.
    pub(super) fn fails(&self, gpu: &CheckedGpu) -> bool {
        !self.is_incomplete && !self.served.contains(gpu.target())
    }

    /// Returns the option with which the file's own compiler adds code for a GPU.
    pub(super) fn flag_for(&self, gpu: &Target) -> String {
        if ChosenGpu::listed(gpu.clone()).is_future() {
            return "PTX for a target without a suffix".to_owned();
        }
        match gpu.nvcc_flag("sm") {
            Some(flag) if self.is_from_nvcc => flag,
            _ => gpu.compile_flag(),
        }
    }

    /// Returns a message that says why no code runs on the GPU, and what to do about it.
    pub(super) fn why_unserved(&self, gpu: &CheckedGpu) -> Diagnostic {
        let offered: BTreeSet<&Target> = self.labels.iter().map(|(target, _)| target).collect();
        let is_perhaps = self.perhaps_served.contains(gpu.target());
        let verb = if is_perhaps && gpu.target().sm().is_some() { "is sure to run" } else { "runs" };
        let problem = Diagnostic::new(format!("no device code {verb} on {gpu}"));
        if offered.is_empty() {
            return problem.note("no device code was found in it");
        }
        let problem = problem.note(format!("the file holds code for {}", text::join(&offered, ", ")));
        let flag = self.flag_for(gpu.target());
        let fitting: Vec<&ImageLabel> = self.labels.iter().filter(|label| gpu.may_load(label)).collect();
        match fitting.first() {
            None => problem.help(format!("compile with {flag}")),
            Some(_) if is_perhaps && gpu.target().sm().is_some() => problem
                .note("NVIDIA's embedded GPUs share machine code with others only from CUDA 13.2 on")
                .advise(Phrase::NameTheDriver { flag }),
            Some((other, _)) if is_perhaps => problem
                .advise(Phrase::NameTheGpuSettings { assumed: gpu.assumed().to_string(), other: other.to_string() }),
            Some(_) if fitting.iter().all(|(_, format)| *format == ImageFormat::LtoIr) => problem
                .note("the code that would fit is LTO-IR, which only a device link reads")
                .help(format!("link with -dlto for {gpu} too, or compile with {flag}")),
            Some((target, _)) => problem
                .note(format!(
                    "the code for {target} has none of the kernels, cannot be loaded, or needs code that does not fit"
                ))
                .help(format!("compile all source files with {flag}")),
        }
    }
}
