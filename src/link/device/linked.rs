//! The results of the device links: the images, and what the host link must be given because of them.
//!
//! A *device link* links the device code of one language for one GPU, and its result is an *image*. A *plan* holds that
//! link's command and inputs. `device_pipeline.rs` builds [`LinkedImages`], and the registration and the host link read
//! it. The *CPU device* is the host's own CPU, used as an OpenMP device.

use std::{collections::BTreeSet, ffi::OsString, path::PathBuf};

use indexmap::IndexSet;

use crate::{
    backend::Variant,
    base::{Arena, OffloadKind, Origin, Result, Target, machine::Machine},
    format::{host::variable_record::VariableRecord, payload},
    jobs::job::Footprint,
    link::{LinkOutcome, Report, check::variables::SecondCopy, nvcc::LinkedModules, plan::DeviceLinkPlan},
};

/// All that the device links of one program have produced.
#[derive(Default)]
pub(in crate::link) struct LinkedImages<'a> {
    /// Each image, with the variant that says which language and target it is for.
    pub(in crate::link) images: Vec<(Variant, &'a [u8])>,
    /// What the links mean for the objects that nvcc compiled.
    pub(in crate::link) nvcc: LinkedModules<'a>,
    /// The variables of the images that a shared library on the command line has as well.
    pub(in crate::link) second_copies: Vec<SecondCopy>,
    /// What a later link needs to know about the use of the images' variables.
    pub(in crate::link) variable_records: Vec<VariableRecord<'a>>,
    /// The shared libraries that the host must load for the CPU device. An image is loaded from memory, where `$ORIGIN`
    /// means nothing, so it may not find them itself.
    shared_libraries: IndexSet<OsString>,
    /// The files that only the device links have read, which the linker's dependency file must list too.
    pub(in crate::link) files: Vec<PathBuf>,
}

impl<'a> LinkedImages<'a> {
    /// Gathers the results. `images` has one entry for each plan.
    pub(in crate::link) fn new(plans: &[DeviceLinkPlan<'_, 'a>], images: &[&'a [u8]]) -> Self {
        let commands = plans.iter().map(|plan| plan.command);
        let libraries = commands
            .flat_map(|command| command.line.removed_inputs.iter().map(|(path, _)| path).chain(&command.runtime));
        let files = libraries.cloned().collect::<BTreeSet<_>>().into_iter().collect();
        let mut linked = Self { files, nvcc: LinkedModules::new(plans, images), ..Self::default() };
        for (plan, image) in plans.iter().zip(images) {
            linked.images.push((plan.command.variant.clone(), image));
            linked.shared_libraries.extend(plan.shared_libraries.iter().cloned());
            if let Footprint::Known(files) = &plan.recipe.footprint {
                linked.files.extend_from_slice(files);
            }
        }
        linked
    }

    /// Adds the finished images of `--override-image`.
    pub(in crate::link) fn with_overrides(
        mut self,
        overrides: &[(OffloadKind, PathBuf)],
        host: &Machine,
        arena: &'a Arena,
    ) -> Result<Self> {
        for (kind, path) in overrides {
            let bytes = arena.map(path)?;
            let target = payload::target(bytes).map_err(|error| error.within(&Origin::file(path)))?;
            self.images.push((Variant::new(*kind, target.unwrap_or_else(|| Target::new(&host.triple, ""))), bytes));
            self.files.push(path.clone());
        }
        Ok(self)
    }

    /// The arguments that the host link needs besides the user's.
    pub(in crate::link) fn host_args(&self) -> Vec<OsString> {
        let always_linked = |library: &OsString| {
            ["--push-state".into(), "--no-as-needed".into(), "-Bdynamic".into(), library.clone(), "--pop-state".into()]
        };
        self.nvcc.host_args().chain(self.shared_libraries.iter().flat_map(always_linked)).collect()
    }

    /// Returns the result of a successful link, which lists the targets that got an image.
    pub(in crate::link) fn outcome(&self) -> LinkOutcome {
        LinkOutcome::Linked(Report { targets: self.images.iter().map(|(variant, _)| variant.to_string()).collect() })
    }
}
