//! Links one target's bitcode in jobs that are cached apart, to the same code as a *whole link*: an ordinary device
//! link, which does LTO on the whole program at once. docs/reference/incremental.md gives the contract.
//!
//! The program is divided, or *cut*, twice. The first cut, [`groups`], comes before optimisation, and makes *groups* of
//! definitions that can be optimised independently. A small group is compiled by its job. A large one is only
//! optimised, and the second cut, [`parts`], divides its code generation into *parts*. In between, a *review* of the
//! optimised code checks that the groups were independent. One cheap link, the *join*, makes the image of all objects.
//!
//! Both cuts resolve names with [`program`] and choose the size of their jobs with [`batch`]. [`slices`] writes each
//! job's *slices*: copies of modules (or *units*) that hold only what the job needs. [`names`] keeps an edit from
//! changing other jobs' names. [`build_ids`] does the same for another checkout, by replacing the *build IDs* that
//! clang derives from a source's location and puts into symbols. [`join`] prepares the objects.
//!
//! This module runs no tool: its caller asks [`IncrementalLink::next_step`] for tasks, runs them, and hands their
//! outputs back. A [`Refusal`] tells the caller to make a whole link instead.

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
    groups::{Group, GroupResult, GroupSlicer, Groups, UnshareableDefinitions},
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

/// Some bitcode modules, each with the index of the link's input that it was made from.
type IndexedModules<'a> = Vec<(usize, &'a [u8])>;

/// What both cuts need to know about the link, besides its inputs.
pub(crate) struct CutSettings {
    pub(crate) target: Target,
    pub(crate) lto: LtoTraits,
    /// The number of instructions that are worth a job.
    pub(crate) part_size: usize,
    /// Whether no tool is run, so that every task's output is empty.
    pub(crate) is_dry_run: bool,
}

impl CutSettings {
    /// Whether a whole link would generate AMD code in several of LLVM's partitions (`--lto-partitions`).
    fn has_amd_partitions(&self) -> bool {
        self.lto.has_partitions && self.target.vendor() == Vendor::Amd
    }
}

/// What an incremental link needs next.
pub(crate) enum NextStep<'u, 'a> {
    /// These tasks must be run. They do not depend on each other.
    Run(Vec<PartTask<'u, 'a>>),
    /// All code is compiled, and these inputs must be linked into the image.
    Join(JoinInputs<'u, 'a>),
}

/// One target's link, as it proceeds.
pub(crate) struct IncrementalLink<'u, 'a> {
    settings: CutSettings,
    /// The cache entry in which slices are remembered from one link to the next.
    memo: Memo<'u>,
    arena: &'a Arena,
    program: Program<'u, 'a>,
    names: Names,
    /// The definitions that groups may not share, as earlier attempts at a grouping have shown.
    unshareable: UnshareableDefinitions,
    groups: Groups,
    /// The task of each group, in the order of `groups.list`.
    group_tasks: Vec<PartTask<'u, 'a>>,
    /// The bitcode that is left for the join to compile, each module with the index of its input.
    late_modules: IndexedModules<'a>,
    /// The second cut, once the groups have been optimised and have passed their review.
    parts: Option<Parts<'u, 'a>>,
    results: TaskResults<'a>,
}

impl<'u, 'a> IncrementalLink<'u, 'a> {
    /// Reads the inputs and makes the first cut. `inputs` is the device code in link order, and tasks refer to an input
    /// by its index there.
    pub(crate) fn new(
        inputs: &[(&'u Origin, &'a [u8])],
        settings: CutSettings,
        memo: Memo<'u>,
        arena: &'a Arena,
    ) -> Result<Self, Refusal> {
        let program = Program::read(inputs, settings.target.vendor())?;
        let mut unshareable = UnshareableDefinitions::default();
        let names = Names::new(&program);
        let groups = Groups::of(&program, &names, &settings, &mut unshareable)?;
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
            unshareable,
            groups,
        };
        link.make_group_tasks()?;
        Ok(link)
    }

    /// Takes in the outputs of one task.
    pub(crate) fn accept(&mut self, task: &PartTask<'u, 'a>, outputs: Vec<&'a [u8]>) {
        self.results.insert(task.key, outputs);
    }

    /// Says what the link needs next. The outputs of all tasks from the last step must have been
    /// [accepted](Self::accept).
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
        let modules = self.write_group_modules()?;
        let program = &self.program;
        let titles = Title::of_each(self.groups.list.iter().map(|group| title_entries(program, group)).collect());
        let task = |((group, title), modules)| PartTask::new(self.work_for(group), title, modules);
        self.group_tasks = self.groups.list.iter().zip(titles).zip(modules).map(task).collect();
        if self.settings.lto.only_generates_code {
            // clang has optimised the only input, so that input is what the group's job would have made.
            for task in self.group_tasks.iter().filter(|task| task.work == PartWork::Optimise) {
                self.results.insert(task.key, vec![program.units[0].bytes]);
            }
        }
        Ok(())
    }

    /// Gives the modules of each group's job, each with the index of its input, and sets `late_modules`.
    fn write_group_modules(&mut self) -> Result<Vec<IndexedModules<'a>>, Refusal> {
        let program = &self.program;
        if self.groups.unsliced.is_some() {
            self.late_modules.clear();
            return Ok(vec![program.units.iter().map(|unit| unit.bytes).enumerate().collect()]);
        }
        let slicer = GroupSlicer::new(program, &self.groups, &self.settings, &self.names);
        let mut jobs: Vec<_> = self.groups.list.par_iter().map(|group| slicer.slices(group)).collect();
        jobs.push(slicer.late_slices());
        let units: Vec<Vec<usize>> = jobs.iter().map(|job| job.iter().map(|slice| slice.unit).collect()).collect();

        // Each grouping after a review has a memo of its own, so that none pushes another out.
        let memo = self.memo.clone().about(format!("groups {}", self.unshareable.len()));
        let requests: Vec<_> = jobs.into_iter().flatten().collect();
        let mut written = slices::write(&requests, &memo, self.arena)?.into_iter();
        let mut modules: Vec<Vec<_>> =
            units.into_iter().map(|units| units.into_iter().zip(written.by_ref()).collect()).collect();
        self.late_modules = modules.pop().unwrap_or_default();
        Ok(modules)
    }

    fn work_for(&self, group: &Group) -> PartWork {
        if group.is_cut_again {
            let is_whole_program = self.groups.unsliced.is_some();
            let lists_partitions = is_whole_program && self.settings.has_amd_partitions();
            if lists_partitions { PartWork::OptimiseAndListPartitions } else { PartWork::Optimise }
        } else if group.has_code(&self.program) && self.settings.lto.has_partitions {
            PartWork::CompileInPartitions
        } else {
            PartWork::Compile
        }
    }

    /// Refuses the link unless some change would leave code alone that a whole link would compile again.
    fn check_that_parts_save_work(&self) -> Result<(), Refusal> {
        let with_code = self.groups.list.iter().filter(|group| group.has_code(&self.program));
        let keeps_regions = self.program.build_ids.has_regions() && self.groups.unsliced.is_none();
        match (&Vec::from_iter(with_code)[..], &self.settings.lto.obstacle_to_second_cut) {
            // An edit to one group leaves the others alone.
            ([_, _, ..], _) => Ok(()),
            // The group stays the same when an edit only changes the names of OpenMP's regions.
            ([_], _) if keeps_regions => Ok(()),
            // The second cut divides the group.
            ([only_group], None) if only_group.is_large => Ok(()),
            ([only_group], Some(obstacle)) if only_group.is_large => {
                let reason = self.groups.reasons(&self.program, only_group).into_iter().next();
                let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
                Err(Refusal::Expected(format!("all its code is optimised together{reason}, and {obstacle}")))
            }
            ([only_group], _) if self.outlasts_build_ids(only_group) => Ok(()),
            _ => Err(Refusal::Small),
        }
    }

    /// Whether the program's only group is worth a job of its own, because another checkout can then reuse its code.
    fn outlasts_build_ids(&self, only_group: &Group) -> bool {
        let size: usize = only_group.functions(&self.program).map(|id| self.program.node(id).instructions).sum();
        let is_sliced = self.groups.unsliced.is_none() || only_group.is_cut_again;
        is_sliced && !self.program.build_ids.is_empty() && size >= self.settings.part_size
    }

    /// Starts the second cut if the optimised code bears the groups out, and otherwise makes larger groups.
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
        let unshareable = self.groups.review(&self.program, &self.names, &results)?;
        let modules: Vec<OptimisedModule<'u, 'a>> = modules.into_iter().flatten().collect();
        if !unshareable.is_empty() {
            self.unshareable.extend(unshareable);
            self.groups = Groups::of(&self.program, &self.names, &self.settings, &mut self.unshareable)?;
        } else if let Some(reason) = self.reason_to_list_partitions(&modules) {
            self.groups = Groups::unsliced(&self.program, &self.settings, reason);
        } else {
            self.parts = Some(Parts::new(modules, &self.settings)?);
            return Ok(());
        }
        self.make_group_tasks()
    }

    /// Says why the partitions of a whole link must be known, if they must. Only a job that has the whole program can
    /// list them.
    fn reason_to_list_partitions(&self, modules: &[OptimisedModule<'_, '_>]) -> Option<String> {
        if !self.settings.has_amd_partitions() {
            return None;
        }
        let function = modules.iter().filter(|module| module.partitions.is_none()).find_map(|module| {
            let function = parts::saving::function_in_doubt(&module.program)?;
            Some(module.program.name(function))
        })?;
        Some(format!("the registers that {function} saves depend on LLVM's partitions"))
    }

    /// Reads the module that a group's job has made, for the second cut.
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
        // Among definitions of one name the first must count, so it is inserted last.
        let sources = group.members.iter().rev().map(|&id| (conventions::source_name(&name(id)).to_vec(), source(id)));

        let outputs = &self.results[&task.key];
        let mut unit = BitcodeUnit::read(main_source.origin, outputs[0])?;
        unit.identity = self.group_identity(group);
        let partitions = outputs.get(1).copied();
        Ok(OptimisedModule {
            program: program.optimised(unit)?,
            sources: sources.collect(),
            main_source,
            borrowed_variables: self.groups.borrowed_variables(group).map(name).collect(),
            partitions,
        })
    }

    /// A hash that tells a group from the others, and outlasts most edits.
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

    /// Rewrites a tool's message about a group or a part, so that it has the symbol names of the joined image.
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

/// Runs both cuts for the fuzzers. In place of an optimised module, the second cut gets the first slice of its group.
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

/// The members that a group is named after: its variables, and the functions that are entered from outside.
fn title_entries<'u>(program: &Program<'u, '_>, group: &Group) -> Vec<TitleEntry<'u>> {
    let entry = |&id: &Id| {
        let global = program.global(id);
        let function = (global.kind == Kind::Function).then(|| global.name.to_vec());
        TitleEntry { input: id.unit, origin: program.origin(id), function }
    };
    let is_entry = |id: &&Id| program.global(**id).kind != Kind::Function || program.is_entry(**id);
    group.members.iter().filter(is_entry).map(entry).collect()
}

/// Demangles and quotes a symbol for a message.
fn shown(symbol: &[u8]) -> String {
    format!("`{}`", text::printable(&text::demangle(symbol)))
}
