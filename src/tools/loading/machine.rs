//! One machine: a GPU with all of its settings, and the rules that its driver follows.
//!
//! A GPU's name leaves things open that decide which code it loads. An AMD GPU has SRAM ECC and XNACK each on or off.
//! NVIDIA changed in CUDA 13.2 how its embedded (Jetson) GPUs share code with the others.
//!
//! A [`GpuSetup`] settles these things, so that `prune` and `verify` can ask what each possible setup would load.

use super::{Driver, requirement::CUDA_WITH_NEW_JETSON_RULES};
use crate::base::{
    Target,
    target::{AmdId, JetsonRules, Sm, Suffix},
};

/// A GPU and its driver, with nothing left open. The code of this folder calls it a machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GpuSetup {
    /// The exact target. An AMD GPU has each feature on or off. An NVIDIA GPU has the suffix `a`, since it runs the
    /// code that is specific to it.
    pub(crate) gpu: Target,
    /// Whether the driver shares code with embedded GPUs as before CUDA 13.2, or as since. AMD's GPUs ignore it.
    pub(crate) jetson_rules: JetsonRules,
}

impl GpuSetup {
    /// Returns every machine that a GPU's name may stand for. If one of the `drivers` is for NVIDIA, it decides the
    /// rules.
    ///
    /// The first machine is the one to assume. For AMD it has the default settings, SRAM ECC on and XNACK off. For
    /// NVIDIA it has the older, stricter rules, unless a newer driver is given.
    pub(crate) fn all(named: &Target, drivers: &[Driver]) -> Vec<Self> {
        let machine = |arch: String, jetson_rules| Self { gpu: named.with_arch(&arch), jetson_rules };
        if let Some(id) = named.amd() {
            let settings =
                |given: Option<bool>, default: bool| given.map_or(vec![default, !default], |setting| vec![setting]);
            let mut machines = Vec::new();
            for sramecc in settings(id.sramecc, true) {
                for xnack in settings(id.xnack, false) {
                    let exact = AmdId { sramecc: Some(sramecc), xnack: Some(xnack), ..id };
                    machines.push(machine(exact.to_string(), JetsonRules::BeforeCuda13_2));
                }
            }
            return machines;
        }
        let exact = named.sm().map_or(named.arch().to_owned(), |sm| Sm { suffix: Suffix::Specific, ..sm }.to_string());
        let rules: &[JetsonRules] = match Driver::release_for(drivers, named.vendor()) {
            Some(release) if release >= CUDA_WITH_NEW_JETSON_RULES => &[JetsonRules::SinceCuda13_2],
            Some(_) => &[JetsonRules::BeforeCuda13_2],
            None => &[JetsonRules::BeforeCuda13_2, JetsonRules::SinceCuda13_2],
        };
        rules.iter().map(|&rules| machine(exact.clone(), rules)).collect()
    }

    /// Whether machine code for this target runs on the machine.
    pub(crate) fn runs(&self, code: &Target) -> bool {
        match code.sm().zip(self.gpu.sm()) {
            Some((code, gpu)) => code.fits_under(self.jetson_rules, gpu),
            None => code.fits(&self.gpu),
        }
    }
}
