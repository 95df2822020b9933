//! The device pipeline, which turns the device code of a program's objects into checked images. Every device link that
//! fatlink makes runs here.
//!
//! The stages are: choose the targets, work out each device linker's command, select the code that each link takes (its
//! *members*), plan the links, run them, and check the images. A *unit* is the device code of one object, and a
//! *variant* is one device link: a language, a target and its options.
//!
//! An *image* is the linked device code for one GPU. The callers are `stages.rs` (an ordinary link), `nvcc/dlink.rs`
//! and `old_hip_driver.rs`. *HIP's old driver* is clang without `--offload-new-driver`, which runs fatlink as its `lld`
//! once for each GPU.

use std::{ffi::OsString, path::PathBuf};

use super::{
    Findings, HostInputs, Log, Options,
    check::{
        self,
        variables::{self, FinishedDeviceLink, SecondCopy},
    },
    device::{self, LinkedImages},
    driver::Clang,
    members::{DeviceCodeSources, DeviceMember},
    plan::{self, DeviceLinkPlan},
    targets,
    units::{self, unit::Unit},
};
use crate::{
    backend::{self, BackendSetup, DeviceCommand, Level, toolchain::Hints, toolchain::Llvm},
    base::{
        Arena, Result, Target,
        machine::{Machine, ObjectFormat},
    },
    format::host::archive::File,
    jobs::exec::Runner,
    linkers::line::LinkLine,
};

/// Everything that one run of the pipeline reads.
pub(super) struct DevicePipeline<'m, 'a> {
    pub(super) options: &'m Options,
    /// The host linker's command line, or lld's if the command is [`CommandSource::Given`].
    pub(super) line: &'m LinkLine,
    /// What is known about where the toolchain is.
    pub(super) hints: &'m Hints,
    /// The device code that is linked whether or not anything refers to it.
    pub(super) units: &'m [Unit<'a>],
    /// What the host linker loads. This is `None` if fatlink makes no host link, and then no host library is searched.
    pub(super) host: Option<&'m HostInputs<'a>>,
    /// The shared libraries that fatlink adds to the host's line.
    pub(super) runtimes: &'m [PathBuf],
    /// The files on the host's line that may have had a device link of their own.
    pub(super) separately_linked: &'m [File<'a>],
    pub(super) commands: CommandSource<'m>,
    /// The name under which the cache remembers what this link was made from.
    pub(super) record_name: PathBuf,
    /// The runner of *jobs*, which are runs of tools whose results are cached.
    pub(super) runner: &'m Runner<'m>,
    /// The owner of the mapped files and of the images' bytes.
    pub(super) arena: &'a Arena,
    pub(super) log: Log<'m>,
}

/// Where the device linkers' commands come from.
pub(super) enum CommandSource<'m> {
    /// fatlink chooses the targets for a program that runs on this host machine, and works out their commands.
    Chosen(&'m Machine),
    /// HIP's old driver has chosen a GPU, and has given lld's arguments with a placeholder for the device code.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the stand-in for lld is given a command"))]
    Given(&'m Target, &'m [OsString]),
}

impl<'a> DevicePipeline<'_, 'a> {
    /// Runs the stages in order. In a dry run the jobs are only shown, so the images are not checked.
    pub(super) fn run(&self) -> Result<LinkedImages<'a>> {
        let &Self { options, line, hints, units, host, runner, arena, log, .. } = self;
        check::units(units, log)?;

        log.stage("plan");
        let has_given_command = self.has_given_command();
        let setup = BackendSetup {
            hints,
            llvm: Llvm::for_version(hints, units.iter().filter_map(|unit| unit.llvm_major).max()),
            driver: &options.driver_options(),
            host_line: line,
            level: if has_given_command { None } else { Level::inherited(line, options.clang_args()) },
            trusts_optimised_code: options.incremental && options.is_compilation(),
            save_temps: options.save_temps,
            has_device_code: &|path| units::read::has_device_code(path, arena),
            arena,
        };
        let llvm = setup.llvm.as_ref().ok();
        let requested = targets::RequestedGpus {
            named: targets::named_gpus(options),
            native: targets::native(&options.choice, units, &setup, runner)?,
        };
        let sources = DeviceCodeSources::new(units, host, line, self.runtimes, arena);

        // A library member that a link needs may exist only for a narrower target, such as `gfx90a:xnack+` where the
        // link is for `gfx90a`. Such members collect in `narrowing`, and the targets are chosen again until no more
        // appear.
        let mut narrowing = Vec::new();
        let (commands, members) = loop {
            // Targets, and commands
            let (commands, target_findings) = self.commands(&setup, &narrowing, &requested)?;
            // Members
            let members = sources.select(&commands)?;
            if has_given_command || !sources.add_narrowing(&commands, &members, &mut narrowing) {
                log.report_always(target_findings.about_options)?;
                log.report(target_findings.about_code)?;
                break (commands, members);
            }
        };

        // Recipes
        let plans = plan::make(&commands, members, &sources, &setup, arena, log)?;
        check::plans(&plans, units, llvm, log)?;

        // Device links
        log.stage("device link");
        let images = device::link(&plans, &sources, &self.record_name, options, runner, arena, log)?;
        let mut linked = LinkedImages::new(&plans, &images);
        if let CommandSource::Chosen(machine) = self.commands {
            linked = linked.with_overrides(options.overrides(), machine, arena)?;
        }

        // Check
        if !options.dry_run {
            log.stage("check");
            check::loadable(&linked.images, log)?;
            check::results(&plans, &images, llvm, log)?;
            let named_gpus: &[Target] = if has_given_command { &requested.named } else { &[] };
            check::images(&linked.images, units, named_gpus, log)?;
        }
        let finished = self.finished_links(&plans, &images);
        if !options.no_check {
            linked.second_copies = self.second_copies(&finished);
        }
        if self.may_become_library() {
            linked.variable_records = variables::records(&finished, arena);
        }
        Ok(linked)
    }

    /// Whether HIP's old driver has given the command.
    fn has_given_command(&self) -> bool {
        matches!(self.commands, CommandSource::Given(..))
    }

    /// Whether the images go into an ELF file that fatlink writes, and that a later link may take as an input.
    fn may_become_library(&self) -> bool {
        let is_elf = matches!(self.commands, CommandSource::Chosen(machine) if machine.format == ObjectFormat::Elf);
        let is_program = self.host.is_some() && !self.line.shared() && !self.line.relocatable();
        is_elf && !is_program && !self.options.is_compilation() && self.options.emit_images.is_none()
    }

    /// Joins each of `plans` with its result in `images`.
    fn finished_links<'p>(
        &'p self,
        plans: &'p [DeviceLinkPlan<'p, 'a>],
        images: &[&'a [u8]],
    ) -> Vec<FinishedDeviceLink<'p, 'a>> {
        // The output of `-r` gets further host code in a later link.
        let host = self.host.filter(|_| !self.line.relocatable());
        let links =
            plans.iter().zip(images).map(|(DeviceLinkPlan { command, members, .. }, image)| FinishedDeviceLink {
                variant: &command.variant,
                members: &members.linked,
                image,
                is_in_process: command.is_in_process,
                host_objects: host.map(|host| &host.selection.loaded[..]),
                cache: Some((self.runner, &self.record_name)),
            });
        links.collect()
    }

    /// The device variables that are in the images of `links`, and also in a file that has had a device link of its
    /// own.
    fn second_copies(&self, links: &[FinishedDeviceLink<'_, 'a>]) -> Vec<SecondCopy> {
        let has_given_command = self.has_given_command();
        // HIP's old driver links the device code of every archive member. Only its host link shows which are loaded.
        let is_loaded = |member: &DeviceMember<'_, 'a>| {
            member.pulled.is_none() && !(has_given_command && member.unit.origin.member().is_some())
        };
        // A given line is lld's for the GPU, so the host linker's options must come from the driver.
        let drivers_line =
            if has_given_command { self.options.clang.as_ref().map(Clang::as_host_linkers_line) } else { None };
        let host_line = drivers_line.as_ref().unwrap_or(self.line);
        variables::in_libraries(links, self.separately_linked, &is_loaded, host_line, self.arena)
    }

    /// The command of each device link, and what the user should hear about the choice of targets.
    fn commands(
        &self,
        setup: &BackendSetup<'_>,
        narrowing: &[Unit<'a>],
        requested: &targets::RequestedGpus,
    ) -> Result<(Vec<DeviceCommand>, targets::TargetFindings)> {
        match self.commands {
            CommandSource::Chosen(_) => {
                let (variants, target_findings) = targets::choose(self.options, self.units, narrowing, requested)?;
                Ok((backend::commands(setup, &variants, self.runner)?, target_findings))
            }
            CommandSource::Given(target, lld_args) => {
                let mut about_options = Findings::default();
                let variant = self.options.choice.given_variant(target, requested, &mut about_options.warnings)?;
                let command = DeviceCommand::given(setup, &variant, lld_args.to_vec(), self.runner)?;
                Ok((vec![command], targets::TargetFindings { about_options, about_code: Findings::default() }))
            }
        }
    }
}
