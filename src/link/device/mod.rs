//! Runs the device links, each of which links the device code for one GPU into an *image*. `device_pipeline.rs` calls
//! [`link`] with one *plan* for each, which holds the inputs and a `recipe` that makes the tools' commands.
//!
//! A *job* is a run of tools whose result is cached. A *whole* link is one job. With `--incremental`, the bitcode is
//! instead optimised in *groups* of functions and compiled in *parts*, each by a job of its own, and a last job, the
//! *join*, links the parts' objects.
//!
//! All links proceed together in waves. A wave runs the next jobs of every link, and takes each link one
//! [stage](DeviceLinkStage) further. A link in parts falls back to a whole link if [`IncrementalLink`] gives a
//! [`Refusal`], which is a reason not to use parts, or if a tool rejects one of its jobs twice.

mod cures;
mod failure;
mod linked;
mod misses;
mod summary;

use std::{mem, path::Path};

use rayon::prelude::*;

pub(super) use self::linked::LinkedImages;
use self::summary::TargetSummary;
use super::{Log, Options, check, members::DeviceCodeSources, plan::DeviceLinkPlan};
use crate::{
    backend::{DeviceInput, PartWork},
    base::{Arena, Diagnostic, Error, ImageFormat, Result},
    incremental::{CutSettings, DEFAULT_PART_SIZE, IncrementalLink, JoinInputs, NextStep, PartTask, Refusal},
    jobs::{
        cache::Memo,
        exec::{Failure, JobResult, Runner},
        job::{Footprint, Job},
    },
};

/// Runs the planned links, and gives the image of each.
pub(super) fn link<'a>(
    plans: &[DeviceLinkPlan<'_, 'a>],
    sources: &DeviceCodeSources<'_, 'a>,
    output: &Path,
    options: &Options,
    runner: &Runner<'_>,
    arena: &'a Arena,
    log: Log<'_>,
) -> Result<Vec<&'a [u8]>> {
    let mut links: Vec<DeviceLink<'_, 'a>> = plans.iter().map(|plan| DeviceLink::whole(plan, log)).collect();
    if options.incremental && !plans.is_empty() {
        let memo = runner.memo();
        let stages: Vec<_> = plans.par_iter().map(|plan| first_stage(plan, options, &memo, arena)).collect();
        links.iter_mut().zip(stages).for_each(|(link, stage)| link.enter_stage(stage));
    }
    let images = loop {
        match links.iter().map(DeviceLink::image).collect() {
            Some(images) => break images,
            None => run_wave(&mut links, sources, runner, arena)?,
        }
    };

    let histories = links.iter_mut().map(|link| mem::take(&mut link.history)).collect();
    misses::explain(output, plans, histories, options.incremental, runner, arena, log);
    if !options.dry_run {
        for link in &links {
            log.explain(|| format!("{}: {}", link.plan.recipe.variant, link.summary));
        }
    }
    Ok(images)
}

/// Runs the next jobs of all links. If one job fails, no link moves on, and the next wave tries again.
fn run_wave<'a>(
    links: &mut [DeviceLink<'_, 'a>],
    sources: &DeviceCodeSources<'_, 'a>,
    runner: &Runner<'_>,
    arena: &'a Arena,
) -> Result<()> {
    let mut jobs = Vec::new();
    let mut job_ranges = Vec::new();
    for link in links.iter() {
        let first = jobs.len();
        jobs.extend(link.jobs()?);
        job_ranges.push(first..jobs.len());
    }
    match runner.run(&jobs, arena) {
        Ok(results) => {
            for (link, range) in links.iter_mut().zip(&job_ranges) {
                link.accept(&jobs[range.clone()], &results[range.clone()])?;
            }
            let stages = links.iter_mut().map(|link| mem::replace(&mut link.stage, DeviceLinkStage::Whole));
            let stages: Vec<_> = Vec::from_iter(stages).into_par_iter().map(DeviceLinkStage::next).collect();
            links.iter_mut().zip(stages).for_each(|(link, stage)| link.enter_stage(stage));
        }
        Err(Failure { job, error, may_be_the_input }) => {
            let link = &mut links[job_ranges.partition_point(|range| range.end <= job)];
            if matches!(link.stage, DeviceLinkStage::Whole) {
                return Err(failure::explain(error, link.plan, sources));
            }
            if !may_be_the_input {
                return Err(error);
            }
            link.retry(&error);
        }
    }
    Ok(())
}

/// Starts a link in parts, or says why the plan must be linked whole.
fn first_stage<'p, 'a>(
    plan: &DeviceLinkPlan<'p, 'a>,
    options: &Options,
    memo: &Memo<'p>,
    arena: &'a Arena,
) -> Result<DeviceLinkStage<'p, 'a>, Refusal> {
    let mut formats = plan.inputs.iter().map(|input| ImageFormat::of(input.bytes));
    if formats.all(|format| matches!(format, ImageFormat::Cubin | ImageFormat::Hsaco | ImageFormat::Elf)) {
        return Err(Refusal::Compiled);
    }
    let obstacle = match &plan.recipe.footprint {
        // Each part might write the same report over the last one's.
        Footprint::Unknown(reason) if !options.save_temps => Some(reason.clone()),
        _ => plan.recipe.obstacle_to_parts(),
    };
    if let Some(obstacle) = obstacle {
        return Err(Refusal::Expected(obstacle));
    }
    let settings = CutSettings {
        target: plan.recipe.variant.target.clone(),
        lto: plan.recipe.lto.clone(),
        part_size: options.part_size.unwrap_or(DEFAULT_PART_SIZE),
        is_dry_run: options.dry_run,
    };
    let inputs: Vec<_> = plan.inputs.iter().map(|input| (input.origin, input.bytes)).collect();
    let memo = memo.clone().about(plan.recipe.variant.to_string());
    DeviceLinkStage::Parts(Box::new(IncrementalLink::new(&inputs, settings, memo, arena)?), Vec::new()).next()
}

/// What a link does next.
enum DeviceLinkStage<'p, 'a> {
    /// One job links all the device code.
    Whole,
    /// These tasks of an incremental link are run.
    Parts(Box<IncrementalLink<'p, 'a>>, Vec<PartTask<'p, 'a>>),
    /// The parts' objects are linked into the image.
    Join(Box<IncrementalLink<'p, 'a>>, JoinInputs<'p, 'a>),
    /// The link has given this image.
    Done(&'a [u8]),
}

impl DeviceLinkStage<'_, '_> {
    /// The stage that follows `Parts` once its tasks' results have been accepted. Any other stage stays as it is.
    fn next(self) -> Result<Self, Refusal> {
        let Self::Parts(mut parts, _) = self else { return Ok(self) };
        Ok(match parts.next_step()? {
            NextStep::Run(tasks) => Self::Parts(parts, tasks),
            NextStep::Join(inputs) => Self::Join(parts, inputs),
        })
    }
}

/// One plan's link, as it proceeds.
struct DeviceLink<'p, 'a> {
    plan: &'p DeviceLinkPlan<'p, 'a>,
    stage: DeviceLinkStage<'p, 'a>,
    /// Whether a job of this stage has failed before.
    has_failed: bool,
    /// A tool's complaint about a part or the join. It shows a fault of fatlink's only if the whole link then succeeds.
    rejection: Option<String>,
    /// What the tools have said about the parts.
    messages: String,
    /// What the jobs were made from, with which `--explain` accounts for a cache miss.
    history: misses::JobHistory,
    /// The counts and times for the last line that `--explain` prints about this link.
    summary: TargetSummary,
    log: Log<'p>,
}

impl<'p, 'a> DeviceLink<'p, 'a> {
    /// Starts a link that one job will make.
    fn whole(plan: &'p DeviceLinkPlan<'p, 'a>, log: Log<'p>) -> Self {
        Self {
            plan,
            stage: DeviceLinkStage::Whole,
            has_failed: false,
            rejection: None,
            messages: String::new(),
            history: misses::JobHistory::default(),
            summary: TargetSummary::default(),
            log,
        }
    }

    /// Moves on to a stage, or to a whole link after a refusal. Before the join, `--explain` lists the groups and
    /// parts.
    fn enter_stage(&mut self, stage: Result<DeviceLinkStage<'p, 'a>, Refusal>) {
        self.stage = stage.unwrap_or_else(|refusal| {
            self.report(&refusal);
            DeviceLinkStage::Whole
        });
        let variant = self.plan.recipe.variant;
        if let DeviceLinkStage::Join(parts, inputs) = &self.stage
            && self.log.explains
        {
            parts.explain_groups().iter().for_each(|line| self.log.explain(|| format!("{variant} {line}")));
            let count = inputs.parts.len();
            self.log.explain(|| format!("{variant} is linked in {count} part{}", if count == 1 { "" } else { "s" }));
            for (part, number) in inputs.parts.iter().zip(1..) {
                self.log.explain(|| format!("{variant} part {number}: {part}"));
            }
        }
    }

    /// Says why the target is linked whole. That is a note only if parts might have saved time.
    fn report(&self, refusal: &Refusal) {
        let line = format!("{} is linked whole: {refusal}", self.plan.recipe.variant);
        if refusal.costs_time() {
            self.log.note(&Diagnostic::new(line));
        } else {
            self.log.detail(&line);
            self.log.explain(|| line);
        }
    }

    /// The jobs of the current stage.
    fn jobs(&self) -> Result<Vec<Job<'a>>> {
        let DeviceLinkPlan { recipe, inputs, .. } = self.plan;
        let part_job = |task: &PartTask<'p, 'a>| {
            let label = format!("{} {} ({})", recipe.variant, task.work.noun(), task.title);
            recipe.part(label, &self.inputs(&task.modules), inputs, task.work)
        };
        match &self.stage {
            DeviceLinkStage::Whole => Ok(vec![recipe.whole(inputs)?]),
            DeviceLinkStage::Parts(_, tasks) => tasks.iter().map(part_job).collect(),
            DeviceLinkStage::Join(_, join) => {
                let objects = join.objects.iter().map(|&(origin, bytes)| DeviceInput { origin, bytes, features: None });
                Ok(vec![recipe.join(&Vec::from_iter(objects.chain(self.inputs(&join.modules))))?])
            }
            DeviceLinkStage::Done(_) => Ok(Vec::new()),
        }
    }

    /// Takes in the result of each job of the current stage.
    fn accept(&mut self, jobs: &[Job<'a>], results: &[JobResult<'a>]) -> Result<()> {
        self.has_failed = false;
        results.iter().for_each(|result| self.summary.add_job(result));
        match (&mut self.stage, results) {
            (DeviceLinkStage::Parts(parts, tasks), _) => {
                for ((task, job), result) in tasks.iter().zip(jobs).zip(results) {
                    let reads_inputs = task.work.reads_inputs() || self.plan.recipe.lto.only_generates_code;
                    self.history.add(result, job, reads_inputs);
                    if self.log.explains && task.work != PartWork::Optimise {
                        self.summary.add_part(task.title.in_full(), result);
                    }
                    // A job that is only for comparison repeats the warnings of its part.
                    if task.work != PartWork::GenerateForComparison {
                        self.messages += &parts.with_real_names(&result.log);
                        self.messages.push('\n');
                    }
                    parts.accept(task, result.outputs.clone());
                }
            }
            (DeviceLinkStage::Join(parts, inputs), [result]) => {
                self.summary.set_joined(&inputs.parts);
                self.history.add_join(result, &jobs[0]);
                let image = result.outputs[0];
                let checked = parts.check(image);
                match self.check_image(image, &self.messages) {
                    Ok(()) => self.enter_stage(checked.map(|()| DeviceLinkStage::Done(image))),
                    Err(error) => self.try_whole(&error),
                }
            }
            (DeviceLinkStage::Whole, [result]) => {
                self.summary.set_whole(result);
                self.history.add(result, &jobs[0], true);
                self.check_image(result.outputs[0], &result.log)?;
                self.stage = DeviceLinkStage::Done(result.outputs[0]);
                if let Some(rejection) = self.rejection.take() {
                    self.report(&Refusal::Fault(rejection));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks the linked image for faults that the tools let pass. `messages` is what they have said about its code.
    fn check_image(&self, image: &[u8], messages: &str) -> Result<()> {
        let DeviceLinkPlan { recipe, members, .. } = self.plan;
        check::registers::not_imported(recipe.variant, messages, &members.linked)?;
        check::shared_memory::reachable_traps(recipe.variant, image, messages, &members.linked)
    }

    /// Handles a tool's refusal of a part or the join: the job is tried once more, and then the program is linked
    /// whole.
    ///
    /// Only a whole link can tell whether the program is at fault, since a missing function may be called from dead
    /// code alone. A whole link gives other bytes, though, so a failure that happens just once must not lead to it.
    fn retry(&mut self, error: &Error) {
        if mem::replace(&mut self.has_failed, true) {
            self.try_whole(error);
        } else {
            self.log.detail(&format!("trying again after: {error}"));
        }
    }

    /// Gives up on parts after `error`, so that the next wave links the program whole.
    fn try_whole(&mut self, error: &Error) {
        self.log.detail(&format!("trying a whole link after: {error}"));
        self.rejection = Some(error.to_string());
        self.stage = DeviceLinkStage::Whole;
    }

    /// Makes a job's inputs from modules, each of which takes the origin and features of the plan's input with its
    /// index.
    fn inputs(&self, modules: &[(usize, &'a [u8])]) -> Vec<DeviceInput<'p, 'a>> {
        modules.iter().map(|&(index, bytes)| DeviceInput { bytes, ..self.plan.inputs[index] }).collect()
    }

    /// Returns the linked image, once the link is done.
    fn image(&self) -> Option<&'a [u8]> {
        if let DeviceLinkStage::Done(image) = self.stage { Some(image) } else { None }
    }
}
