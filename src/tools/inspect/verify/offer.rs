//! Which GPUs one file, or several, serve, and why another is not served.

use std::collections::BTreeSet;

use super::{Opened, coverage::Gpu};
use crate::{
    base::{Diagnostic, ImageFormat, Target, Vendor, text},
    format::container::Label,
    tools::loading::{ChosenGpu, Inventory, Standing},
};

#[derive(Default)]
pub(super) struct Offer {
    pub(super) labels: BTreeSet<Label>,
    /// The vendors whose runtimes are given some kernels, or were before `prune` ran.
    vendors: Vec<Vendor>,
    /// Those of them for whose GPUs in general some code is meant, and not for certain ones alone.
    general_vendors: Vec<Vendor>,
    pub(super) served: BTreeSet<Target>,
    /// The GPUs that are served by more than stray containers, which a program loads by hand if at all.
    pub(super) firmly_served: BTreeSet<Target>,
    /// The GPUs that are served only with another setting or driver than the assumed one.
    pub(super) perhaps_served: BTreeSet<Target>,
    pub(super) is_from_nvcc: bool,
    /// Whether some code could not be read, which might have served.
    pub(super) is_incomplete: bool,
}

impl Offer {
    pub(super) fn add(&mut self, other: &Self) {
        self.labels.extend(other.labels.iter().cloned());
        self.vendors.extend(&other.vendors);
        self.general_vendors.extend(&other.general_vendors);
        self.firmly_served.extend(other.firmly_served.iter().cloned());
        self.served.extend(other.served.iter().cloned());
        self.perhaps_served.extend(other.perhaps_served.iter().cloned());
        self.is_from_nvcc |= other.is_from_nvcc;
        self.is_incomplete |= other.is_incomplete;
    }

    pub(super) fn note_vendors(&mut self, inventory: &Inventory<'_, '_>, images: &[Opened]) {
        for vendor in [Vendor::Amd, Vendor::Nvidia] {
            let concerned = inventory.fat_binaries.iter().filter(|fat_binary| inventory.concerns(fat_binary, vendor));
            let mut own = concerned.flat_map(|fat_binary| &fat_binary.images).map(|&image| &images[image]);
            let has_kernels = own.any(|image| image.is_reached && image.may_have_kernels());
            if has_kernels || inventory.has_emptied(vendor) || inventory.is_gutted(vendor) {
                self.vendors.push(vendor);
                if !inventory.is_special(vendor) {
                    self.general_vendors.push(vendor);
                }
            }
        }
    }

    pub(super) fn has_code_for(&self, gpu: &Gpu) -> bool {
        self.vendors.contains(&gpu.target().vendor())
    }

    /// How a library bears on whether its package runs on the GPU. `None` if it tells nothing either way.
    pub(super) fn standing(&self, gpu: &Gpu) -> Option<Standing> {
        if !self.fails(gpu) {
            return self.firmly_served.contains(gpu.target()).then_some(Standing::Serves);
        }
        let is_general = self.general_vendors.contains(&gpu.target().vendor());
        Some(if is_general { Standing::HasNothing } else { Standing::Special })
    }

    pub(super) fn fails(&self, gpu: &Gpu) -> bool {
        !self.is_incomplete && !self.served.contains(gpu.target())
    }

    /// The option of the file's own compiler that adds a GPU.
    pub(super) fn flag_for(&self, gpu: &Target) -> String {
        if ChosenGpu::listed(gpu.clone()).is_future() {
            return "PTX for a target without a suffix".to_owned();
        }
        gpu.nvcc_flag("sm").filter(|_| self.is_from_nvcc).unwrap_or_else(|| gpu.compile_flag())
    }

    pub(super) fn why_unserved(&self, gpu: &Gpu) -> Diagnostic {
        let offered: BTreeSet<&Target> = self.labels.iter().map(|(target, _)| target).collect();
        let is_perhaps = self.perhaps_served.contains(gpu.target());
        let verb = if is_perhaps && gpu.target().sm().is_some() { "is sure to run" } else { "runs" };
        let problem = Diagnostic::new(format!("no device code {verb} on {gpu}"));
        if offered.is_empty() {
            return problem.note("no device code was found in it");
        }
        let problem = problem.note(format!("the file holds code for {}", text::join(&offered, ", ")));
        let flag = self.flag_for(gpu.target());
        let fitting: Vec<&Label> = self.labels.iter().filter(|label| gpu.chosen().may_load(label)).collect();
        match fitting.first() {
            None => problem.help(format!("compile with {flag}")),
            Some(_) if is_perhaps && gpu.target().sm().is_some() => problem
                .note("NVIDIA's embedded GPUs share machine code with others only from CUDA 13.2 on")
                .help(format!("pass --driver 13.2 if yours is that new, or compile with {flag}")),
            Some((other, _)) if is_perhaps => problem
                .help(format!("{} was assumed; if the GPU is set up otherwise, pass --gpu {other}", gpu.assumed())),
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
