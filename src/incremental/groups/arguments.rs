//! Whether a whole link knows nothing about the arguments of a helper.
//!
//! Before it inlines a function, LLVM optimises it for what all its callers have in common: a constant, or a range. A job
//! has only some of the callers, and is told that the others may pass anything. That is the truth if, for each parameter,
//! some call passes a value that LLVM cannot know anything about.

use foldhash::HashSet;

use super::super::program::{Id, Program};
use crate::{
    base::Result,
    format::bitcode::{Kind, Provenance},
};

pub(super) struct Arguments<'r, 'u, 'a> {
    program: &'r Program<'u, 'a>,
    /// The parameters, each with its function, that have been found to be unknown.
    unknown: HashSet<(Id, usize)>,
}

impl<'r, 'u, 'a> Arguments<'r, 'u, 'a> {
    pub(super) fn new(program: &'r Program<'u, 'a>) -> Self {
        Self { program, unknown: HashSet::default() }
    }

    pub(super) fn are_the_same_in_every_job(&mut self, helper: Id) -> Result<bool> {
        let program = self.program;
        // Every job that has such a helper has its one caller too.
        let has_one_caller = program.uses(helper).chunk_by(|one, other| one.user == other.user).count() == 1;
        if has_one_caller && !program.is_root(helper) {
            return Ok(true);
        }
        for (parameter, &is_used) in program.flow(helper)?.uses_parameter.iter().enumerate() {
            if is_used && !self.is_unknown(helper, parameter)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Searches the callers, and theirs in turn, for one that passes an unknown value.
    fn is_unknown(&mut self, function: Id, parameter: usize) -> Result<bool> {
        let start = (function, parameter);
        let mut seen = HashSet::from_iter([start]);
        let mut pending = vec![start];
        while let Some((function, parameter)) = pending.pop() {
            let mut is_unknown = self.has_unseen_callers(function) || self.unknown.contains(&(function, parameter));
            for caller in self.program.uses(function).iter().map(|it| it.user) {
                if is_unknown {
                    break;
                }
                for provenance in self.passed_by(caller, function, parameter)? {
                    match provenance {
                        Provenance::Volatile => is_unknown = true,
                        Provenance::ContentOf(index) => is_unknown |= self.has_unknown_content(Id { index, ..caller }),
                        Provenance::Parameter(own) if seen.insert((caller, own)) => {
                            is_unknown |= self.has_unseen_callers(caller);
                            pending.push((caller, own));
                        }
                        Provenance::Parameter(_) | Provenance::Other => {}
                    }
                }
            }
            if is_unknown {
                self.unknown.insert(start);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What each of the caller's calls of the function passes for one parameter.
    fn passed_by(&self, caller: Id, function: Id, parameter: usize) -> Result<Vec<Provenance>> {
        let program = self.program;
        if program.global(caller).kind != Kind::Function {
            return Ok(Vec::new());
        }
        let calls = program.flow(caller)?.calls.iter();
        let calls = calls.filter(|&&(index, _)| program.definition(Id { index, ..caller }) == Some(function));
        Ok(calls.filter_map(|(_, arguments)| arguments.get(parameter).copied()).collect())
    }

    /// Whether LLVM must reckon with calls that it cannot see, at the point where it looks at arguments.
    fn has_unseen_callers(&self, function: Id) -> bool {
        let program = self.program;
        // OpenMP's optimiser sends the direct calls of any function but a kernel to a private copy.
        let keeps_its_callers = program.is_kernel(function) || !program.is_openmp;
        let is_in_table = program.uses(function).iter().any(|it| program.global(it.user).kind == Kind::Variable);
        (program.is_preserved(function) || is_in_table) && keeps_its_callers
    }

    fn has_unknown_content(&self, variable: Id) -> bool {
        let program = self.program;
        program.definition(variable).is_none_or(|definition| {
            let is_shared_array = program.is_shared_memory(definition) && program.content(definition).is_array;
            is_shared_array || (program.is_preserved(definition) && !program.global(definition).is_constant)
        })
    }
}
