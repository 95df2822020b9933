//! Links one target's bitcode in jobs that are cached apart, to the code that a whole link gives.
//!
//! docs/reference/incremental.md gives the contract. There are two cuts. The first, [`groups`], comes before
//! optimisation and parts only what is independent. A small group is compiled by its job. A large one is only
//! optimised, and the second cut, [`parts`], divides its code generation. One cheap link joins the objects.
//!
//! Both cuts resolve names with [`program`], choose the size of their jobs with [`batch`], and have [`slices`] write the
//! bitcode. [`names`] keeps an edit from changing other jobs' names, and [`build_ids`] does the same for another checkout.
//! [`join`] prepares the objects.

mod batch;
mod build_ids;
mod conventions;
mod groups;
mod join;
mod names;
mod order;
mod parts;
mod program;
mod refusal;
mod sets;
mod slices;
mod task;
#[cfg(test)]
mod tests;
mod title;

use rayon::prelude::*;

use self::{
    groups::{Cautions, Group, GroupResult, GroupSlicer, Groups},
    names::Names,
    parts::{OptimisedModule, Parts, SourceFile},
    program::{BitcodeUnit, Id, Program},
    task::TaskResults,
    title::{Title, TitleEntry},
};
pub(crate) use self::{join::JoinInputs, refusal::Refusal, task::PartTask};
use crate::{
    backend::{LtoTraits, PartWork},
    base::{Arena, Origin, Target, Vendor, text},
    format::bitcode::Kind,
    jobs::cache::Memo,
};

/// About this many instructions of bitcode take as long to compile as lld takes to start.
pub(crate) const DEFAULT_PART_SIZE: usize = 800;

pub(crate) struct CutSettings {
    pub(crate) target: Target,
    pub(crate) lto: LtoTraits,
    /// The number of instructions that are worth a job.
    pub(crate) part_size: usize,
    /// In a dry run, every output is empty.
    pub(crate) is_dry_run: bool,
}

impl CutSettings {
    fn has_amd_partitions(&self) -> bool {
        self.lto.has_partitions && self.target.vendor() == Vendor::Amd
    }
}

/// What an incremental link needs next.
pub(crate) enum NextStep<'u, 'a> {
    /// These tasks, which do not depend on each other.
    Run(Vec<PartTask<'u, 'a>>),
    Join(JoinInputs<'u, 'a>),
}

/// One target's link, as it proceeds.
pub(crate) struct IncrementalLink<'u, 'a> {
    settings: CutSettings,
    memo: Memo<'u>,
    arena: &'a Arena,
    program: Program<'u, 'a>,
    names: Names,
    cautions: Cautions,
    groups: Groups,
    /// One for each group.
    group_tasks: Vec<PartTask<'u, 'a>>,
    /// The bitcode that is left for the join.
    late_modules: Vec<(usize, &'a [u8])>,
    /// The second cut, once the groups have been optimised and have passed their review.
    parts: Option<Parts<'u, 'a>>,
    results: TaskResults<'a>,
}

impl<'u, 'a> IncrementalLink<'u, 'a> {
    /// `inputs` is the device code in link order. Tasks refer to it by its indexes.
    pub(crate) fn new(
        inputs: &[(&'u Origin, &'a [u8])],
        settings: CutSettings,
        memo: Memo<'u>,
        arena: &'a Arena,
    ) -> Result<Self, Refusal> {
        let program = Program::read(inputs, settings.target.vendor())?;
        let mut cautions = Cautions::default();
        let names = Names::new(&program);
        let groups = Groups::of(&program, &names, &settings, &mut cautions)?;
        let mut link = Self {
            memo: program.units.iter().fold(memo, |memo, unit| memo.about(unit.identity.as_bytes())),
            names,
            group_tasks: Vec::new(),
            late_modules: Vec::new(),
            parts: None,
            results: TaskResults::default(),
            settings,
            arena,
            program,
            cautions,
            groups,
        };
        link.make_group_tasks()?;
        Ok(link)
    }

    /// Takes in the outputs of one task.
    pub(crate) fn accept(&mut self, task: &PartTask<'u, 'a>, outputs: Vec<&'a [u8]>) {
        self.results.insert(task.key, outputs);
    }

    /// The outputs of all tasks from the last step must have been [accepted](Self::accept).
    pub(crate) fn next_step(&mut self) -> Result<NextStep<'u, 'a>, Refusal> {
        loop {
            let mut tasks = match &mut self.parts {
                None => self.group_tasks.clone(),
                Some(parts) => parts.advance(&self.results, &self.settings, &self.memo, self.arena)?,
            };
            if tasks.is_empty() && self.parts.is_some() {
                return self.join_inputs().map(NextStep::Join);
            }
            tasks.retain(|task| !self.results.contains_key(&task.key));
            if !tasks.is_empty() {
                return Ok(NextStep::Run(tasks));
            }
            if self.parts.is_none() {
                self.review_groups()?;
            }
        }
    }

    fn make_group_tasks(&mut self) -> Result<(), Refusal> {
        self.check_that_parts_save_work()?;
        let program = &self.program;
        let titles = Title::of_each(self.groups.list.iter().map(|group| title_entries(program, group)).collect());
        let modules: Vec<Vec<(usize, &'a [u8])>> = if self.groups.unsliced.is_some() {
            self.late_modules.clear();
            vec![program.units.iter().map(|unit| unit.bytes).enumerate().collect()]
        } else {
            let slicer = GroupSlicer::new(program, &self.groups, &self.settings, &self.names);
            let mut jobs: Vec<_> = self.groups.list.par_iter().map(|group| slicer.slices(group)).collect();
            jobs.push(slicer.late_slices());
            let units: Vec<Vec<usize>> = jobs.iter().map(|job| job.iter().map(|slice| slice.unit).collect()).collect();
            // Each plan after a review has a memo of its own, so that none pushes another out.
            let memo = self.memo.clone().about(format!("groups {}", self.cautions.len()));
            let requests: Vec<_> = jobs.into_iter().flatten().collect();
            let mut written = slices::write(&requests, &memo, self.arena)?.into_iter();
            let mut modules: Vec<Vec<_>> =
                units.into_iter().map(|units| units.into_iter().zip(written.by_ref()).collect()).collect();
            self.late_modules = modules.pop().unwrap_or_default();
            modules
        };
        let task = |((group, title), modules): ((&Group, _), _)| {
            let work = match (group.is_cut_again, group.functions(program).next()) {
                (true, _) if self.groups.unsliced.is_some() && self.settings.has_amd_partitions() => {
                    PartWork::OptimiseAndListPartitions
                }
                (true, _) => PartWork::Optimise,
                (false, Some(_)) if self.settings.lto.has_partitions => PartWork::CompileInPartitions,
                (false, _) => PartWork::Compile,
            };
            PartTask::new(work, title, modules)
        };
        self.group_tasks = self.groups.list.iter().zip(titles).zip(modules).map(task).collect();
        if self.settings.lto.only_generates_code {
            // The one input is what the group's job would have made.
            for task in self.group_tasks.iter().filter(|task| task.work == PartWork::Optimise) {
                self.results.insert(task.key, vec![program.units[0].bytes]);
            }
        }
        Ok(())
    }

    /// Parts save work if some change leaves code alone that a whole link would compile.
    fn check_that_parts_save_work(&self) -> Result<(), Refusal> {
        let with_code = self.groups.list.iter().filter(|group| group.functions(&self.program).next().is_some());
        let keeps_regions = self.program.build_ids.has_regions() && self.groups.unsliced.is_none();
        match (&Vec::from_iter(with_code)[..], &self.settings.lto.obstacle_to_second_cut) {
            ([_, _, ..], _) => Ok(()),
            ([_], _) if keeps_regions => Ok(()),
            ([only], None) if only.is_large => Ok(()),
            ([only], Some(obstacle)) if only.is_large => {
                let reason = self.groups.reasons(&self.program, only).into_iter().next();
                let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
                Err(Refusal::Expected(format!("all its code is optimised together{reason}, and {obstacle}")))
            }
            ([only], _) if self.outlasts_build_ids(only) => Ok(()),
            _ => Err(Refusal::Small),
        }
    }

    /// Whether the program's only group is worth a job of its own, because another checkout can then reuse its code.
    fn outlasts_build_ids(&self, only: &Group) -> bool {
        let size: usize = only.functions(&self.program).map(|id| self.program.node(id).instructions).sum();
        let is_sliced = self.groups.unsliced.is_none() || only.is_cut_again;
        is_sliced && !self.program.build_ids.is_empty() && size >= self.settings.part_size
    }

    /// Starts the second cut if the optimised code bears the groups out, and otherwise makes larger ones.
    fn review_groups(&mut self) -> Result<(), Refusal> {
        if self.settings.is_dry_run {
            self.parts = Some(Parts::new(Vec::new(), &self.settings)?);
            return Ok(());
        }
        let read = |(group, task): (&Group, &PartTask<'u, 'a>)| {
            group.is_cut_again.then(|| self.optimised_module(group, task)).transpose()
        };
        let modules: Vec<_> = self.groups.list.par_iter().zip(&self.group_tasks).map(read).collect();
        let modules: Vec<Option<OptimisedModule<'u, 'a>>> = modules.into_iter().collect::<Result<_, _>>()?;
        let results: Vec<GroupResult<'_, 'u, 'a>> = (modules.iter().zip(&self.group_tasks))
            .map(|(module, task)| match module {
                Some(module) => GroupResult::Optimised(&module.program),
                None => GroupResult::Objects(&self.results[&task.key]),
            })
            .collect();
        let cautions = self.groups.review(&self.program, &self.names, &results)?;
        let modules: Vec<OptimisedModule<'u, 'a>> = modules.into_iter().flatten().collect();
        if !cautions.is_empty() {
            self.cautions.extend(cautions);
            self.groups = Groups::of(&self.program, &self.names, &self.settings, &mut self.cautions)?;
        } else if let Some(reason) = self.reason_to_list_partitions(&modules) {
            self.groups = Groups::unsliced(&self.program, &self.settings, reason);
        } else {
            self.parts = Some(Parts::new(modules, &self.settings)?);
            return Ok(());
        }
        self.make_group_tasks()
    }

    /// Only a job that has the whole program can list the partitions of a whole link.
    fn reason_to_list_partitions(&self, modules: &[OptimisedModule<'_, '_>]) -> Option<String> {
        let mut unlisted = modules.iter().filter(|it| it.partitions.is_none() && self.settings.has_amd_partitions());
        let function = unlisted.find_map(|it| Some(it.program.name(parts::saving::function_in_doubt(&it.program)?)))?;
        Some(format!("the registers that {function} saves depend on LLVM's partitions"))
    }

    fn optimised_module(&self, group: &Group, task: &PartTask<'u, 'a>) -> Result<OptimisedModule<'u, 'a>, Refusal> {
        let program = &self.program;
        let source = |id: Id| SourceFile {
            input: id.unit,
            origin: program.origin(id),
            identity: program.units[id.unit].identity,
        };
        let main_source = source(group.members[0]);
        let name = |id: Id| match self.groups.unsliced {
            Some(_) => program.global(id).name.to_vec(),
            None => program.build_ids.stable(program.global(id).name).into_owned(),
        };
        // Of namesakes, the first counts.
        let sources = group.members.iter().rev().map(|&id| (conventions::source_name(&name(id)).to_vec(), source(id)));

        let outputs = &self.results[&task.key];
        let mut unit = BitcodeUnit::read(main_source.origin, outputs[0])?;
        unit.identity = self.group_identity(group);
        let partitions = outputs.get(1).copied();
        Ok(OptimisedModule { program: program.optimised(unit)?, sources: sources.collect(), main_source, partitions })
    }

    /// Tells a group from the others, and outlasts most edits.
    fn group_identity(&self, group: &Group) -> blake3::Hash {
        let first = group.functions(&self.program).next().unwrap_or(group.members[0]);
        let symbol = self.names.symbol(&self.program, first);
        blake3::hash(&symbol)
    }

    fn join_inputs(&self) -> Result<JoinInputs<'u, 'a>, Refusal> {
        let mut join = JoinInputs { objects: Vec::new(), modules: self.late_modules.clone(), parts: Vec::new() };
        for (group, task) in self.groups.list.iter().zip(&self.group_tasks) {
            let outputs = &self.results[&task.key];
            if self.settings.is_dry_run {
                join.add(&task.title, outputs.iter().copied());
            } else if task.work == PartWork::CompileInPartitions {
                let offered = self.groups.offered_symbols(&self.program, &self.names, group);
                let objects = join::with_private_names(outputs, &offered, &self.group_identity(group), self.arena)?;
                join.add(&task.title, objects);
            } else if task.work == PartWork::Compile {
                join.add(&task.title, [outputs[0]]);
            }
        }
        for (title, object) in self.parts.iter().flat_map(Parts::objects) {
            join.add(title, [object]);
        }
        if !self.settings.is_dry_run {
            join.finish(&self.program, self.arena)?;
        }
        Ok(join)
    }

    /// Says what is optimised together and why.
    pub(crate) fn explain_groups(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.settings.lto.only_generates_code {
            return lines;
        }
        for (group, task) in self.groups.list.iter().zip(&self.group_tasks) {
            let reasons = self.groups.reasons(&self.program, group);
            lines.extend(reasons.iter().map(|reason| format!("optimises {} together: {reason}", task.title)));
        }
        lines
    }

    /// What a tool has said about a group or a part, with the names that the joined image has.
    pub(crate) fn with_real_names(&self, message: &str) -> String {
        String::from_utf8_lossy(&self.program.build_ids.real(message.as_bytes())).into_owned()
    }

    /// Checks that the joined image's kernels declare what the parts need, and can be launched with that.
    pub(crate) fn check(&self, image: &[u8]) -> Result<(), Refusal> {
        let kernels = self.parts.as_ref().map(Parts::dependent_kernels).transpose()?.unwrap_or_default();
        let kernels = kernels
            .into_iter()
            .map(|(symbol, needed)| (self.program.build_ids.real(symbol).into_owned(), needed))
            .collect();
        parts::bounds::check(image, &self.settings.target, &kernels)
    }
}

/// Runs both cuts for the fuzzers. In place of an optimised module, the second gets the first slice of its group.
#[cfg(any(test, fuzzing))]
pub(crate) fn cut_without_tools<'a>(inputs: &[(&Origin, &'a [u8])], target: Target, arena: &'a Arena) {
    let lto = LtoTraits { level: 2, ..LtoTraits::default() };
    let settings = CutSettings { target, lto, part_size: 0, is_dry_run: false };
    let Ok(mut link) = IncrementalLink::new(inputs, settings, Memo::default(), arena) else { return };
    while let Ok(NextStep::Run(tasks)) = link.next_step() {
        for task in &tasks {
            let output = task.modules.first().filter(|_| task.work == PartWork::Optimise);
            link.accept(task, vec![output.map_or(&[], |&(_, slice)| slice)]);
        }
    }
}

fn title_entries<'u>(program: &Program<'u, '_>, group: &Group) -> Vec<TitleEntry<'u>> {
    let entry = |&id: &Id| {
        let global = program.global(id);
        let function = (global.kind == Kind::Function).then(|| global.name.to_vec());
        TitleEntry { input: id.unit, origin: program.origin(id), function }
    };
    let is_entry = |id: &&Id| program.global(**id).kind != Kind::Function || program.is_entry(**id);
    group.members.iter().filter(is_entry).map(entry).collect()
}

/// A symbol, as messages show it.
fn shown(symbol: &[u8]) -> String {
    format!("`{}`", text::printable(&text::demangle(symbol)))
}
