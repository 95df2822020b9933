//! Divides optimised modules into *parts*, for each of which one cached job generates code.
//!
//! This is the *second cut* of an incremental link, and needs nothing of the first, which came before optimisation. The
//! link makes a [`Parts`], calls [`Parts::advance`] and runs its tasks until none is left, and takes the
//! [`Parts::objects`].
//!
//! [`plan`] says which parts a module has. A part's *roots* are the definitions that it alone puts into the image, and
//! its *reach* is what its indirect calls may lead to. [`calls`] says how a part calls a function, and [`slice`]
//! chooses its *slice*: the copy of the module that its job gets. Slices are remembered between links in a *memo*,
//! which is an entry of the cache.
//!
//! On AMD GPUs a caller's code depends on its callees' *figures*: their use of registers and stack. Parts are therefore
//! compiled in rounds, and a caller's part gets a *stand-in*, an empty body with the same figures, for each callee from
//! an earlier round. [`resources`] carries the figures from one round to the next, [`saving`] says which copy of a
//! function a part needs, [`hints`] checks that a stand-in has not changed its callers' code, and [`bounds`] checks the
//! image in the end.

pub(super) mod bounds;
mod calls;
mod folding;
mod hints;
mod plan;
mod resources;
pub(super) mod saving;
mod slice;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use self::{
    plan::{ModulePlan, Part, Reach},
    resources::{Figures, RegisterCounts},
    slice::PartSlicer,
};
use super::{
    CutSettings, Refusal, conventions,
    names::Names,
    program::{Id, Program},
    slices::{self, SliceRequest},
    task::{PartTask, TaskKey, TaskResults},
    title::{Title, TitleEntry},
};
use crate::{
    backend::{LtoTraits, PartWork},
    base::{Arena, Origin, Vendor},
    format::{
        bitcode::{Kind, Scaffold, StandIn},
        part_object,
    },
    jobs::cache::Memo,
};

/// One of the link's inputs.
#[derive(Clone, Copy)]
pub(super) struct SourceFile<'u> {
    /// The file's index among the link's inputs.
    pub(super) input: usize,
    pub(super) origin: &'u Origin,
    /// A hash that tells the file from the others, and survives edits.
    pub(super) identity: blake3::Hash,
}

/// A module on which nothing is left to do but to generate code.
pub(super) struct OptimisedModule<'u, 'a> {
    /// The module, as a program that has no other module.
    pub(super) program: Program<'u, 'a>,
    /// The file that each definition came from, by its [source name](conventions::source_name).
    pub(super) sources: HashMap<Vec<u8>, SourceFile<'u>>,
    /// The file that stands for each definition which `sources` lacks.
    pub(super) main_source: SourceFile<'u>,
    /// The names of the variables that the module's group has borrowed, and that another group defines.
    pub(super) borrowed_variables: HashSet<Vec<u8>>,
    /// LLVM's list of its partitions (`--lto-partitions`), if the module is the whole program for an AMD GPU and a
    /// whole link has any.
    pub(super) partitions: Option<&'a [u8]>,
}

impl<'u> OptimisedModule<'u, '_> {
    fn source_of(&self, id: Id) -> SourceFile<'u> {
        let name = conventions::source_name(self.program.global(id).name);
        self.sources.get(name).copied().unwrap_or(self.main_source)
    }
}

/// How far one part has come. A compiled part holds its object.
enum PartState<'a> {
    /// The part has no task yet. It may need figures from other parts first.
    Waiting,
    /// The part's task is running. A part with stand-ins has a second task too, whose object must be the same.
    Running(TaskKey, Option<TaskKey>),
    Compiled(&'a [u8]),
}

/// One module's plan, and how far its parts have come.
struct ModuleProgress<'u, 'a> {
    module: OptimisedModule<'u, 'a>,
    names: Names,
    /// The functions that callers must copy, because a stand-in has turned out to be impossible.
    without_stand_in: HashSet<Id>,
    plan: ModulePlan,
    /// The state of each of the plan's parts.
    states: Vec<PartState<'a>>,
    /// The figures of the functions that have been compiled, as far as other parts need them.
    figures: HashMap<Id, Figures>,
    stand_ins: HashMap<Id, StandIn>,
}

impl<'u, 'a> ModuleProgress<'u, 'a> {
    fn start(module: OptimisedModule<'u, 'a>, settings: &CutSettings) -> Result<Self, Refusal> {
        let without_stand_in = HashSet::default();
        let plan = ModulePlan::of(&module, settings, &without_stand_in)?;
        Ok(Self {
            names: Names::new(&module.program),
            states: plan.parts.iter().map(|_| PartState::Waiting).collect(),
            figures: HashMap::default(),
            stand_ins: HashMap::default(),
            module,
            without_stand_in,
            plan,
        })
    }

    /// The roots of a part whose figures other parts need.
    fn reported(&self, part: &Part, counts_indirect_callees: bool) -> Vec<Id> {
        let is_needed = |&id: &Id| {
            self.plan.with_stand_in.contains(&id)
                || (counts_indirect_callees && plan::is_callable(&self.module.program, id))
        };
        part.roots.iter().copied().filter(is_needed).collect()
    }

    /// Takes in the outputs of a part's job, and gives the functions that can have no stand-in after all.
    fn accept(
        &mut self,
        index: usize,
        outputs: &[&'a [u8]],
        counts_indirect_callees: bool,
        arena: &'a Arena,
    ) -> Result<Vec<Id>, Refusal> {
        let failed_stand_ins = self.read_figures(index, outputs, counts_indirect_callees)?;
        let object = outputs[0];
        let has_scaffolds = self.module.program.vendor == Vendor::Amd;
        let edited = if has_scaffolds { part_object::without_sections(object, Scaffold::SECTION)? } else { None };
        self.states[index] = PartState::Compiled(edited.map_or(object, |edited| arena.keep(edited)));
        Ok(failed_stand_ins)
    }

    /// Records the figures that a part's job has reported, and makes stand-ins from them. Gives the functions for which
    /// no stand-in can be made, or whose stand-in in this part had other figures than the function.
    fn read_figures(
        &mut self,
        index: usize,
        outputs: &[&[u8]],
        counts_indirect_callees: bool,
    ) -> Result<Vec<Id>, Refusal> {
        let part = &self.plan.parts[index];
        let reported = self.reported(part, counts_indirect_callees);
        let mut failed_stand_ins = Vec::new();
        if reported.is_empty() && part.stand_ins.is_empty() {
            return Ok(failed_stand_ins);
        }
        let answers = resources::read_reported_figures(outputs[0], reported.len() + part.stand_ins.len())?;
        let (of_roots, of_stand_ins) = answers.split_at(reported.len());
        for (id, figures) in part.stand_ins.iter().zip(of_stand_ins) {
            if self.figures[id] != *figures {
                failed_stand_ins.push(*id);
            }
        }
        for (&id, &figures) in reported.iter().zip(of_roots) {
            self.figures.insert(id, figures);
            if self.plan.with_stand_in.contains(&id) {
                let symbol = slice::symbol_in_assembly(self.names.symbol(&self.module.program, id))?;
                let preserved = outputs.get(1).and_then(|listing| resources::preserved_registers(listing, &symbol));
                match preserved.and_then(|registers| resources::stand_in(&figures, &registers)) {
                    Some(stand_in) => _ = self.stand_ins.insert(id, stand_in),
                    None => failed_stand_ins.push(id),
                }
            }
        }
        Ok(failed_stand_ins)
    }
}

/// Code generation for some modules, as it proceeds.
pub(super) struct Parts<'u, 'a> {
    modules: Vec<ModuleProgress<'u, 'a>>,
    /// The title of each part of each module.
    titles: Vec<Vec<Title<'u>>>,
    /// Whether some kernel must declare the registers of functions that it calls through pointers.
    counts_indirect_callees: bool,
    /// The number of rounds so far. Each round has a memo of its own for its slices.
    rounds: usize,
}

impl<'u, 'a> Parts<'u, 'a> {
    pub(super) fn new(modules: Vec<OptimisedModule<'u, 'a>>, settings: &CutSettings) -> Result<Self, Refusal> {
        let started: Vec<_> = modules.into_par_iter().map(|module| ModuleProgress::start(module, settings)).collect();
        let modules: Vec<ModuleProgress<'u, 'a>> = started.into_iter().collect::<Result<_, _>>()?;
        let declares_reach = |progress: &ModuleProgress<'_, '_>| {
            progress.plan.parts.iter().any(|part| part.declares_reach(&progress.module.program))
        };
        let counts_indirect_callees = modules.iter().any(declares_reach);
        Ok(Self { titles: titles(&modules), modules, counts_indirect_callees, rounds: 0 })
    }

    /// Takes in the results of the last round's tasks, and gives the next round's. An empty list means that all parts
    /// are compiled.
    pub(super) fn advance(
        &mut self,
        results: &TaskResults<'a>,
        settings: &CutSettings,
        memo: &Memo<'_>,
        arena: &'a Arena,
    ) -> Result<Vec<PartTask<'u, 'a>>, Refusal> {
        self.accept(results, settings, arena)?;
        let callee_registers = self.indirect_callee_registers()?;
        let mut ready = Vec::new();
        let mut requests = Vec::new();
        for (module_index, progress) in self.modules.iter().enumerate() {
            let waiting = progress.states.iter().enumerate().filter(|(_, state)| matches!(state, PartState::Waiting));
            for (index, _) in waiting {
                for (work, request) in self.requests(progress, index, callee_registers, &settings.lto)? {
                    ready.push((module_index, index, work));
                    requests.push(request);
                }
            }
        }
        self.rounds += 1;
        let slices = slices::write(&requests, &memo.clone().about(self.rounds.to_le_bytes()), arena)?;

        let mut tasks = Vec::new();
        for ((module_index, index, work), slice) in ready.into_iter().zip(slices) {
            let progress = &mut self.modules[module_index];
            let roots = &progress.plan.parts[index].roots;
            let source = roots.first().map_or(progress.module.main_source, |&root| progress.module.source_of(root));
            let task = PartTask::new(work, self.titles[module_index][index].clone(), vec![(source.input, slice)]);
            progress.states[index] = match progress.states[index] {
                PartState::Running(first_key, _) => PartState::Running(first_key, Some(task.key)),
                _ => PartState::Running(task.key, None),
            };
            tasks.push(task);
        }
        let mut states = self.modules.iter().flat_map(|progress| &progress.states);
        if tasks.is_empty() && states.any(|state| matches!(state, PartState::Waiting)) {
            return Err(Refusal::Fault("some parts wait for each other".to_owned()));
        }
        Ok(tasks)
    }

    /// Takes in the results of the running parts. If a stand-in has failed, its module gets a new plan and all parts
    /// start again.
    fn accept(&mut self, results: &TaskResults<'a>, settings: &CutSettings, arena: &'a Arena) -> Result<(), Refusal> {
        let mut has_new_plan = false;
        for progress in &mut self.modules {
            let mut failed_stand_ins = Vec::new();
            for index in 0..progress.states.len() {
                if let PartState::Running(key, comparison) = progress.states[index] {
                    if comparison.is_some_and(|comparison| results[&comparison][0] != results[&key][0]) {
                        failed_stand_ins.extend(&progress.plan.parts[index].stand_ins);
                    }
                    failed_stand_ins.extend(progress.accept(
                        index,
                        &results[&key],
                        self.counts_indirect_callees,
                        arena,
                    )?);
                }
            }
            if !failed_stand_ins.is_empty() {
                progress.without_stand_in.extend(failed_stand_ins);
                progress.plan = ModulePlan::of(&progress.module, settings, &progress.without_stand_in)?;
                has_new_plan = true;
            }
        }
        if has_new_plan {
            for progress in &mut self.modules {
                progress.states = progress.plan.parts.iter().map(|_| PartState::Waiting).collect();
                progress.figures.clear();
                progress.stand_ins.clear();
            }
            self.titles = titles(&self.modules);
        }
        Ok(())
    }

    /// The most registers that any function uses to which a pointer may lead, or `None` while some are not known.
    fn indirect_callee_registers(&self) -> Result<Option<IndirectCalleeRegisters>, Refusal> {
        let mut all = IndirectCalleeRegisters {
            outside_waiting_part: RegisterCounts::default(),
            everywhere: Some(RegisterCounts::default()),
        };
        if !self.counts_indirect_callees {
            return Ok(Some(all));
        }
        for progress in &self.modules {
            let program = &progress.module.program;
            for part in &progress.plan.parts {
                for function in part.roots.iter().filter(|&&id| plan::is_callable(program, id)) {
                    match progress.figures.get(function) {
                        Some(figures) if figures.named_barriers > 0 => {
                            return Err(Refusal::Expected(format!("{} uses named barriers", program.name(*function))));
                        }
                        Some(figures) => {
                            all.outside_waiting_part = all.outside_waiting_part.max(figures.registers);
                            all.everywhere = all.everywhere.map(|most| most.max(figures.registers));
                        }
                        None if part.declares_reach(program) => all.everywhere = None,
                        None => return Ok(None),
                    }
                }
            }
        }
        Ok(Some(all))
    }

    /// The registers that a part's kernels must declare for their indirect calls, or `None` while they are not known.
    fn indirect_registers(
        &self,
        progress: &ModuleProgress<'_, '_>,
        part: &Part,
        all: Option<IndirectCalleeRegisters>,
    ) -> Option<RegisterCounts> {
        let has_callable = part.roots.iter().any(|&id| plan::is_callable(&progress.module.program, id));
        match &part.reach {
            Reach::Any if has_callable => Some(all?.outside_waiting_part),
            Reach::Any => all?.everywhere,
            Reach::Listed(functions) => functions
                .difference(&part.roots)
                .try_fold(RegisterCounts::default(), |most, id| Some(most.max(progress.figures.get(id)?.registers))),
        }
    }

    /// The work and the slice for each of a part's jobs. The list is empty if the part has to wait for others.
    fn requests<'r>(
        &self,
        progress: &'r ModuleProgress<'u, 'a>,
        index: usize,
        callee_registers: Option<IndirectCalleeRegisters>,
        lto: &LtoTraits,
    ) -> Result<Vec<(PartWork, SliceRequest<'r, 'u, 'a>)>, Refusal> {
        let ModuleProgress { module: OptimisedModule { program, borrowed_variables, .. }, names, plan, .. } = progress;
        let part = &plan.parts[index];
        let stand_ins = part.stand_ins.iter().map(|&id| Some((id, progress.stand_ins.get(&id)?.clone())));
        let Some(stand_ins) = stand_ins.collect::<Option<HashMap<Id, StandIn>>>() else { return Ok(Vec::new()) };
        let mut indirect_registers = None;
        if part.declares_reach(program) {
            let Some(registers) = self.indirect_registers(progress, part, callee_registers) else {
                return Ok(Vec::new());
            };
            indirect_registers = Some(registers);
        }

        let reported = &progress.reported(part, self.counts_indirect_callees);
        let selection = PartSlicer { program, names, lto, plan, part, reported, borrowed_variables }
            .selection(&stand_ins, indirect_registers)?;
        let work = match reported.iter().any(|id| plan.with_stand_in.contains(id)) {
            true => PartWork::GenerateAndListRegisters,
            false => PartWork::Generate,
        };
        let request = |selection| SliceRequest { program, unit: 0, selection };
        if part.stand_ins.is_empty() {
            return Ok(vec![(work, request(selection))]);
        }
        let with_hints = |is_memory_bound| request(hints::forced(program, part, &selection, is_memory_bound));
        Ok(vec![(work, with_hints(false)), (PartWork::GenerateForComparison, with_hints(true))])
    }

    /// The finished objects, each with its title.
    pub(super) fn objects(&self) -> impl Iterator<Item = (&Title<'u>, &'a [u8])> {
        let states = self.modules.iter().flat_map(|progress| &progress.states);
        self.titles.iter().flatten().zip(states).filter_map(|(title, state)| match state {
            PartState::Compiled(object) => Some((title, *object)),
            PartState::Waiting | PartState::Running(..) => None,
        })
    }

    /// The AMD kernels that may have registers from other parts, each with the least that it needs for an indirect
    /// call.
    pub(super) fn dependent_kernels(&self) -> Result<Vec<(&'a [u8], RegisterCounts)>, Refusal> {
        let callee_registers = self.indirect_callee_registers()?;
        let mut kernels = Vec::new();
        for progress in &self.modules {
            let program = &progress.module.program;
            for part in progress.plan.parts.iter().filter(|part| !part.stand_ins.is_empty() || !part.reach.is_empty()) {
                // Beside a function to which it is tied, a kernel may have no indirect call of its own.
                let has_only_kernels = !part.roots.iter().any(|&id| program.is_device_function(id));
                let needed = if has_only_kernels {
                    self.indirect_registers(progress, part, callee_registers).unwrap_or_default()
                } else {
                    RegisterCounts::default()
                };
                let own_kernels = part.roots.iter().filter(|&&id| program.is_kernel(id));
                kernels.extend(own_kernels.map(|&id| (program.global(id).name, needed)));
            }
        }
        Ok(kernels)
    }
}

/// The most registers that any function uses to which a pointer may lead.
///
/// One part may have both such a function and a kernel that waits for these counts. That *waiting part* cannot wait for
/// itself, so LLVM counts its functions when it is compiled.
#[derive(Clone, Copy)]
struct IndirectCalleeRegisters {
    /// The counts that the waiting part uses, which need not include its own functions.
    outside_waiting_part: RegisterCounts,
    /// The counts over all parts, or `None` until the waiting part has been compiled.
    everywhere: Option<RegisterCounts>,
}

/// The title of each part of each module.
fn titles<'u>(modules: &[ModuleProgress<'u, '_>]) -> Vec<Vec<Title<'u>>> {
    let mut jobs = Vec::new();
    for ModuleProgress { module, plan, .. } in modules {
        let entry = |&root: &Id| {
            let global = module.program.global(root);
            let SourceFile { input, origin, .. } = module.source_of(root);
            TitleEntry { input, origin, function: (global.kind == Kind::Function).then(|| global.name.to_vec()) }
        };
        jobs.extend(plan.parts.iter().map(|part| part.roots.iter().map(entry).collect()));
    }
    let mut titles = Title::of_each(jobs).into_iter();
    modules.iter().map(|progress| titles.by_ref().take(progress.plan.parts.len()).collect()).collect()
}
