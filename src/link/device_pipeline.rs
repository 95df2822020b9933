//! The device pipeline: the stages from units to checked images. Every device link that fatlink makes runs here.

use std::{ffi::OsString, path::PathBuf};

use super::{
    Findings, HostInputs, Log, Options,
    check::{
        self,
        variables::{self, FinishedDeviceLink},
    },
    device::{self, LinkedImages},
    driver::Clang,
    members::{DeviceCodeSources, DeviceMember},
    plan::{self, DeviceLinkPlan},
    targets,
    units::{self, unit::Unit},
};
use crate::{
    backend::{self, Command, Level, Setup, toolchain::Hints, toolchain::Llvm},
    base::{Arena, Result, Target, machine::Machine},
    format::host::archive::File,
    jobs::exec::Runner,
    linkers::line::LinkLine,
};

pub(super) struct DevicePipeline<'m, 'a> {
    pub(super) options: &'m Options,
    pub(super) line: &'m LinkLine,
    pub(super) hints: &'m Hints,
    pub(super) units: &'m [Unit<'a>],
    /// `None` where the link has no host side, and so no libraries.
    pub(super) host: Option<&'m HostInputs<'a>>,
    /// The shared libraries that fatlink adds to the host's line.
    pub(super) runtimes: &'m [PathBuf],
    /// The files on the host's line that may have had a device link of their own.
    pub(super) linked_apart: &'m [File<'a>],
    pub(super) commands: CommandSource<'m>,
    /// The name under which the cache remembers what this link was made from.
    pub(super) record_name: PathBuf,
    pub(super) runner: &'m Runner<'m>,
    pub(super) arena: &'a Arena,
    pub(super) log: Log<'m>,
}

/// Where the device linkers' commands come from.
pub(super) enum CommandSource<'m> {
    /// fatlink chooses the targets for a program on this host, and works out their commands.
    Chosen(&'m Machine),
    /// The compiler driver has chosen a GPU, and has given lld's arguments with a placeholder for the device code.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the stand-in for lld is given a command"))]
    Given(&'m Target, &'m [OsString]),
}

impl<'a> DevicePipeline<'_, 'a> {
    pub(super) fn run(&self) -> Result<LinkedImages<'a>> {
        let &Self { options, line, hints, units, host, runner, arena, log, .. } = self;
        check::units(units, log)?;

        log.stage("plan");
        let is_given = matches!(self.commands, CommandSource::Given(..));
        let setup = Setup {
            hints,
            llvm: Llvm::for_version(hints, units.iter().filter_map(|unit| unit.llvm_major).max()),
            driver: &options.driver_options(),
            host_line: line,
            level: Level::inherited(line, options.clang_words()).filter(|_| !is_given),
            trusts_optimised_code: options.incremental && options.is_compilation(),
            save_temps: options.save_temps,
            has_device_code: &|path| units::read::has_device_code(path, arena),
            arena,
        };
        let llvm = setup.llvm.as_ref().ok();
        let wishes = targets::RequestedGpus {
            named: targets::named_gpus(options),
            native: targets::native(&options.choice, units, &setup, runner)?,
        };
        let sources = DeviceCodeSources::new(units, host, line, self.runtimes, arena);

        // A member may exist only for a narrower target, such as `gfx90a:xnack+`. The targets are then chosen again.
        let mut narrowing = Vec::new();
        let (commands, members) = loop {
            // Targets, and commands
            let (commands, chosen) = self.commands(&setup, &narrowing, &wishes)?;
            // Members
            let members = sources.select(&commands)?;
            if is_given || !sources.add_narrowing(&commands, &members, &mut narrowing) {
                log.report_always(chosen.about_options)?;
                log.report(chosen.about_code)?;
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
            check::images(&linked.images, units, if is_given { &wishes.named } else { &[] }, log)?;
        }
        if !options.no_check {
            // HIP's old driver links the device code of every member. Only its host link shows which of them are loaded.
            let is_loaded = |member: &DeviceMember<'_, 'a>| {
                member.pulled.is_none() && !(is_given && member.unit.origin.member().is_some())
            };
            let links =
                plans.iter().zip(&images).map(|(DeviceLinkPlan { command, members, .. }, image)| FinishedDeviceLink {
                    variant: &command.variant,
                    members: &members.linked,
                    image,
                    is_in_process: command.is_in_process,
                });
            let links: Vec<FinishedDeviceLink<'_, 'a>> = links.collect();
            let drivers_line = options.clang.as_ref().filter(|_| is_given).map(Clang::as_host_linkers_line);
            let host_line = drivers_line.as_ref().unwrap_or(line);
            linked.second_copies = variables::in_libraries(&links, self.linked_apart, &is_loaded, host_line, arena);
        }
        Ok(linked)
    }

    fn commands(
        &self,
        setup: &Setup<'_>,
        narrowing: &[Unit<'a>],
        wishes: &targets::RequestedGpus,
    ) -> Result<(Vec<Command>, targets::Remarks)> {
        match self.commands {
            CommandSource::Chosen(_) => {
                let (variants, remarks) = targets::choose(self.options, self.units, narrowing, wishes)?;
                Ok((backend::commands(setup, &variants, self.runner)?, remarks))
            }
            CommandSource::Given(target, words) => {
                let mut about_options = Findings::default();
                let variant = self.options.choice.given_variant(target, wishes, &mut about_options.warnings)?;
                let command = Command::given(setup, &variant, words.to_vec(), self.runner)?;
                Ok((vec![command], targets::Remarks { about_options, about_code: Findings::default() }))
            }
        }
    }
}
