//! Runs the device links, each as one job or in parts.

mod cures;
mod failure;
mod linked;
mod misses;

use std::{mem, path::Path};

use rayon::prelude::*;

pub(super) use self::linked::Linked;
use super::{Log, Options, check, members::Sources, plan::Plan};
use crate::{
    backend::Input,
    base::{Arena, Error, Result, text},
    incremental::{self, Cut, Part},
    jobs::{
        cache::Memo,
        exec::{Failure, JobResult, Runner},
        job::{Footprint, Job},
    },
};

/// The image of each plan.
pub(super) fn link<'a>(
    plans: &[Plan<'_, 'a>],
    sources: &Sources<'_, 'a>,
    output: &Path,
    options: &Options,
    runner: &Runner<'_>,
    arena: &'a Arena,
    log: Log<'_>,
) -> Result<Vec<&'a [u8]>> {
    let mut links: Vec<DeviceLink<'_, 'a>> =
        plans.iter().map(|plan| DeviceLink { plan, stage: Stage::Whole, has_failed: false, log }).collect();
    if options.incremental && !plans.is_empty() {
        let memo = runner.memo();
        let cuts: Vec<_> = plans.par_iter().map(|plan| cut(plan, options.save_temps, &memo, arena)).collect();
        links.iter_mut().zip(cuts).for_each(|(link, cut)| link.adopt(cut));
    }
    let mut history: Vec<misses::Jobs> = plans.iter().map(|_| Default::default()).collect();
    // Each wave takes every link one stage further.
    loop {
        if let Some(images) = links.iter().map(DeviceLink::image).collect() {
            misses::explain(output, plans, history, runner, arena, log);
            return Ok(images);
        }
        let jobs: Vec<Vec<Job<'a>>> = links.iter().map(DeviceLink::jobs).collect::<Result<_>>()?;
        let (owners, jobs): (Vec<usize>, Vec<Job<'a>>) = jobs
            .into_iter()
            .enumerate()
            .flat_map(|(owner, jobs)| jobs.into_iter().map(move |job| (owner, job)))
            .unzip();
        match runner.run(&jobs, arena) {
            Ok(results) => {
                for (index, (link, history)) in links.iter_mut().zip(&mut history).enumerate() {
                    let own = results.iter().zip(&jobs).zip(&owners).filter(|(_, owner)| **owner == index);
                    let own: Vec<(&JobResult<'a>, &Job<'a>)> = own.map(|(done, _)| done).collect();
                    own.iter()
                        .for_each(|(result, job)| history.add(result, job, !matches!(link.stage, Stage::Join(..))));
                    let Plan { recipe, members, .. } = link.plan;
                    match own.iter().try_for_each(|(result, _)| {
                        check::registers::not_imported(recipe.variant, &result.log, &members.linked)?;
                        check::shared_memory::reachable_traps(recipe.variant, result, &members.linked)
                    }) {
                        Ok(()) => link.advance(own.iter().map(|(result, _)| result.outputs[0]).collect(), arena)?,
                        Err(error) if matches!(link.stage, Stage::Whole) => return Err(error),
                        Err(error) => link.fall_back(&error.to_string()),
                    }
                }
            }
            Err(Failure { job, error, may_be_the_input }) => {
                let link = &mut links[owners[job]];
                if matches!(link.stage, Stage::Whole) {
                    return Err(failure::explain(error, link.plan, sources));
                } else if !may_be_the_input {
                    return Err(error);
                }
                link.retry(&error);
            }
        }
    }
}

fn cut<'p, 'a>(
    plan: &Plan<'p, 'a>,
    keeps_files: bool,
    memo: &Memo<'_>,
    arena: &'a Arena,
) -> Result<Cut<'p, 'a>, String> {
    let obstacle = match &plan.recipe.footprint {
        // Each part might write the same report over the last one's.
        Footprint::Unknown(reason) if !keeps_files => Some(reason.clone()),
        _ => plan.recipe.obstacle_to_parts(),
    };
    let inputs: Vec<_> =
        plan.inputs.iter().map(|&Input { origin, bytes, .. }| incremental::Input { origin, bytes }).collect();
    let vendor = plan.recipe.variant.target.vendor();
    let memo = memo.clone().about(plan.recipe.variant.to_string());
    obstacle.map_or_else(|| Cut::of(&inputs, vendor, plan.recipe.obstacle_to_pointers.clone(), memo, arena), Err)
}

/// What a link does next.
enum Stage<'p, 'a> {
    Whole,
    Parts(Box<Cut<'p, 'a>>),
    /// Each part's object, under the name of its first unit, and the bitcode that was left for the join.
    Join(Box<Cut<'p, 'a>>, Vec<Input<'p, 'a>>),
    Done(&'a [u8]),
}

struct DeviceLink<'p, 'a> {
    plan: &'p Plan<'p, 'a>,
    stage: Stage<'p, 'a>,
    /// Whether a job of this stage has failed before.
    has_failed: bool,
    log: Log<'p>,
}

impl<'p, 'a> DeviceLink<'p, 'a> {
    fn adopt(&mut self, cut: Result<Cut<'p, 'a>, String>) {
        let cut = match cut {
            Ok(cut) => cut,
            Err(reason) => return self.fall_back(&reason),
        };
        let (variant, count, log) = (self.plan.recipe.variant, cut.parts.len(), self.log);
        if cut.saves_work() {
            log.explain(|| format!("{variant} is linked in {count} part{}", if count == 1 { "" } else { "s" }));
        } else {
            self.fall_back("there is no second part with code");
        }
        for (part, number) in cut.parts.iter().zip(1..) {
            log.explain(|| format!("{variant} part {number}: {}", contents(part)));
            part.reasons
                .iter()
                .for_each(|reason| log.explain(|| format!("{variant} part {number} is merged: {reason}")));
        }
        if cut.saves_work() {
            self.stage = Stage::Parts(Box::new(cut));
        }
    }

    fn fall_back(&mut self, reason: &str) {
        let line = format!("{} is linked whole: {reason}", self.plan.recipe.variant);
        self.log.detail(&line);
        self.log.explain(|| line);
        self.stage = Stage::Whole;
    }

    fn jobs(&self) -> Result<Vec<Job<'a>>> {
        let Plan { recipe, inputs, .. } = self.plan;
        let part_job = |part: &Part<'p, 'a>| {
            recipe.part(format!("{} part ({part})", recipe.variant), &self.inputs(&part.modules), part.call_stack)
        };
        match &self.stage {
            Stage::Whole => Ok(vec![recipe.whole(inputs)?]),
            Stage::Parts(cut) => cut.pending().map(part_job).collect(),
            Stage::Join(_, objects) => Ok(vec![recipe.join(objects)?]),
            Stage::Done(_) => Ok(Vec::new()),
        }
    }

    /// There is an output for each of its jobs.
    fn advance(&mut self, outputs: Vec<&'a [u8]>, arena: &'a Arena) -> Result<()> {
        self.has_failed = false;
        match mem::replace(&mut self.stage, Stage::Whole) {
            Stage::Whole => self.stage = Stage::Done(outputs[0]),
            Stage::Parts(mut cut) => match cut.accept(&outputs, arena) {
                Ok(None) => self.stage = Stage::Parts(cut),
                Ok(Some(objects)) => {
                    let object =
                        |(part, bytes): (&Part<'p, 'a>, _)| Input { origin: part.units[0], bytes, features: None };
                    let objects =
                        cut.parts.iter().zip(objects).map(object).chain(self.inputs(&cut.late_modules)).collect();
                    self.stage = Stage::Join(cut, objects);
                }
                Err(reason) => self.fall_back(&reason),
            },
            Stage::Join(cut, _) => {
                cut.check(outputs[0], &self.plan.recipe.variant.to_string())?;
                self.stage = Stage::Done(outputs[0]);
            }
            done @ Stage::Done(_) => self.stage = done,
        }
        Ok(())
    }

    /// After a tool has turned down a part or the join. Only the whole program can tell whether it is at fault: a missing
    /// function may be called from dead code alone. But that gives other bytes, so the failure must be no accident.
    fn retry(&mut self, error: &Error) {
        if mem::replace(&mut self.has_failed, true) {
            self.fall_back(&error.to_string());
        } else {
            self.log.detail(&format!("trying again after: {error}"));
        }
    }

    fn inputs(&self, modules: &[(usize, &'a [u8])]) -> Vec<Input<'p, 'a>> {
        modules.iter().map(|&(index, bytes)| Input { bytes, ..self.plan.inputs[index] }).collect()
    }

    fn image(&self) -> Option<&'a [u8]> {
        if let Stage::Done(image) = self.stage { Some(image) } else { None }
    }
}

fn contents(part: &Part<'_, '_>) -> String {
    let units = part.contents();
    if part.helpers.is_empty() {
        units
    } else {
        format!("{units}, with copies from {}", text::join(&part.helpers, ", "))
    }
}
