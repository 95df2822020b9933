//! Finds out whether a whole link knows nothing about the arguments of a helper: a small function that jobs copy.
//!
//! Before it inlines a function, LLVM optimises it for what all its callers have in common: a constant, or a range. A
//! job has only some of the callers, and is told that the others may pass anything. That is the truth if, for each
//! parameter, some call that LLVM cannot find to be dead passes a value that it cannot know anything about.

use foldhash::HashMap;

use super::super::program::{Id, Program};
use crate::{
    base::Result,
    format::bitcode::{Dependence, FlowCall, Kind, Provenance},
};

/// The search gives up on a chain of callers that is longer than this.
const LONGEST_CHAIN: usize = 64;

/// What the calls of a function may show.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fact {
    /// Some call of the function is not dead.
    IsCalled,
    /// Some call that is not dead passes an unknown value for the parameter with this index.
    IsUnknown(usize),
}

/// A search through callers for unknown arguments, which remembers its results.
pub(super) struct ArgumentSearch<'r, 'u, 'a> {
    program: &'r Program<'u, 'a>,
    /// Whether each fact has been shown for a function. A fact that is still being looked into counts as not shown.
    shown: HashMap<(Id, Fact), bool>,
}

impl<'r, 'u, 'a> ArgumentSearch<'r, 'u, 'a> {
    pub(super) fn new(program: &'r Program<'u, 'a>) -> Self {
        Self { program, shown: HashMap::default() }
    }

    /// Whether each job that copies the helper would know as much about its arguments as a whole link does.
    pub(super) fn are_the_same_in_every_job(&mut self, helper: Id) -> Result<bool> {
        let program = self.program;
        // If the helper has only one caller, every job that has the helper has that caller too.
        let has_one_caller = program.uses(helper).chunk_by(|left, right| left.user == right.user).count() == 1;
        Ok((has_one_caller && !program.is_root(helper)) || self.are_all_unknown(helper, 0)?)
    }

    fn are_all_unknown(&mut self, function: Id, depth: usize) -> Result<bool> {
        for (parameter, &is_used) in self.program.flow(function)?.uses_parameter.iter().enumerate() {
            if is_used && !self.holds(function, Fact::IsUnknown(parameter), depth)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Searches the function's callers, and theirs in turn, for a call that shows the fact.
    fn holds(&mut self, function: Id, fact: Fact, depth: usize) -> Result<bool> {
        let program = self.program;
        if let Some(&is_shown) = self.shown.get(&(function, fact)) {
            return Ok(is_shown);
        }
        let has_unseen_callers = self.has_unseen_callers(function);
        self.shown.insert((function, fact), has_unseen_callers);
        if has_unseen_callers || depth == LONGEST_CHAIN {
            return Ok(has_unseen_callers);
        }
        let users = program.uses(function).iter().map(|usage| usage.user);
        for caller in users.filter(|&user| program.global(user).kind == Kind::Function) {
            for call in &program.flow(caller)?.calls {
                let calls_function = program.definition(Id { index: call.callee, ..caller }) == Some(function);
                if calls_function && self.shows(caller, call, fact, depth + 1)? {
                    self.shown.insert((function, fact), true);
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Whether one call in `caller` shows the fact about its callee.
    fn shows(&mut self, caller: Id, call: &FlowCall, fact: Fact, depth: usize) -> Result<bool> {
        let about_caller = match fact {
            Fact::IsCalled => Fact::IsCalled,
            Fact::IsUnknown(parameter) => match call.arguments.get(parameter) {
                Some(&Provenance::Parameter(callers_parameter)) => Fact::IsUnknown(callers_parameter),
                Some(&Provenance::ContentOf(index)) if self.has_unknown_content(Id { index, ..caller }) => {
                    Fact::IsCalled
                }
                Some(Provenance::Volatile) => Fact::IsCalled,
                _ => return Ok(false),
            },
        };
        if !self.holds(caller, about_caller, depth)? {
            return Ok(false);
        }
        let unknown = if self.are_all_unknown(caller, depth)? { Dependence::Arguments } else { Dependence::None };
        Ok(self.program.flow(caller)?.branches.surely_reach(call.block, unknown))
    }

    /// Whether LLVM must reckon with calls that it cannot see, at the point where it looks at arguments.
    fn has_unseen_callers(&self, function: Id) -> bool {
        let program = self.program;
        // OpenMP's optimiser sends the direct calls of any function but a kernel to a private copy.
        let keeps_its_callers = program.is_kernel(function) || !program.is_openmp;
        let is_in_table = program.uses(function).iter().any(|usage| program.global(usage.user).kind == Kind::Variable);
        (program.is_preserved(function) || is_in_table) && keeps_its_callers
    }

    /// Whether LLVM can know nothing about what a load from the variable gives.
    fn has_unknown_content(&self, variable: Id) -> bool {
        let program = self.program;
        program.definition(variable).is_none_or(|definition| {
            let is_shared_array = program.is_shared_memory(definition) && program.content(definition).is_array;
            is_shared_array || (program.is_preserved(definition) && !program.global(definition).is_constant)
        })
    }
}
