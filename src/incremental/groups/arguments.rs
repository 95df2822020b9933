//! Whether a whole link knows nothing about the arguments of a helper.
//!
//! Before it inlines a function, LLVM optimises it for what all its callers have in common: a constant, or a range. A job
//! has only some of the callers, and is told that the others may pass anything. That is the truth if, for each parameter,
//! some call that LLVM cannot find to be dead passes a value that it cannot know anything about.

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
    /// Some call of it is not dead.
    IsCalled,
    /// Some such call passes an unknown value for this parameter.
    IsUnknown(usize),
}

pub(super) struct Arguments<'r, 'u, 'a> {
    program: &'r Program<'u, 'a>,
    /// Whether each fact has been shown for a function. One that is being looked into counts as not shown.
    shown: HashMap<(Id, Fact), bool>,
}

impl<'r, 'u, 'a> Arguments<'r, 'u, 'a> {
    pub(super) fn new(program: &'r Program<'u, 'a>) -> Self {
        Self { program, shown: HashMap::default() }
    }

    pub(super) fn are_the_same_in_every_job(&mut self, helper: Id) -> Result<bool> {
        let program = self.program;
        // Every job that has such a helper has its one caller too.
        let has_one_caller = program.uses(helper).chunk_by(|one, other| one.user == other.user).count() == 1;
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
        let users = program.uses(function).iter().map(|it| it.user);
        for caller in users.filter(|&user| program.global(user).kind == Kind::Function) {
            for call in &program.flow(caller)?.calls {
                let calls_it = program.definition(Id { index: call.callee, ..caller }) == Some(function);
                if calls_it && self.shows(caller, call, fact, depth + 1)? {
                    self.shown.insert((function, fact), true);
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn shows(&mut self, caller: Id, call: &FlowCall, fact: Fact, depth: usize) -> Result<bool> {
        let about_caller = match fact {
            Fact::IsCalled => Fact::IsCalled,
            Fact::IsUnknown(parameter) => match call.arguments.get(parameter) {
                Some(&Provenance::Parameter(own)) => Fact::IsUnknown(own),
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
