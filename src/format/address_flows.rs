//! Describes where the addresses of variables go in one file of device code, in terms that bitcode and PTX share.
//!
//! A *flow* says that an address which is in one [`Place`] may get to another. Code only reads a variable if no chain
//! of flows, in all the files of a link, leads from the variable to [`Place::Written`]. The order of instructions is
//! ignored, and every use of an address that is not known to be harmless is a flow to that place.
//!
//! Functions and variables are given by their names. Private names of different files are thus confused, which can only
//! add flows.

use std::hash::Hash;

use foldhash::{HashMap, HashSet};

use crate::base::text::starts_with_any;

/// The prefixes of the compiler's variables that hold addresses only to keep or to register what lies there.
const LIST_PREFIXES: [&str; 5] =
    ["llvm.used", "llvm.compiler.used", "__clang_gpu_used_external", ".offloading.entry.", ".omp_offloading.entry."];

/// A place that an address can be in, as seen from outside a function's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place<'a> {
    /// The address of the variable with this name, or the result of the function with this name. A use of a function's
    /// own address counts as a use of its result, since unknown code may call the function through it.
    Symbol(&'a [u8]),
    /// A function's parameter, by its position.
    Parameter(&'a [u8], usize),
    /// Any use of an address that writes, or that is not followed any further.
    Written,
}

/// A function or variable that a file defines.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FlowDefinition<'a> {
    pub(crate) name: &'a [u8],
    /// The number of parameters whose flows are known. It is 0 for machine code and for variables.
    pub(crate) followed_parameters: usize,
}

/// The flows in one file.
#[derive(Debug, Default)]
pub(crate) struct AddressFlows<'a> {
    pub(crate) definitions: Vec<FlowDefinition<'a>>,
    /// Each flow, from its first place to its second.
    pub(crate) flows: Vec<(Place<'a>, Place<'a>)>,
}

impl<'a> AddressFlows<'a> {
    pub(super) fn define(&mut self, name: &'a [u8], followed_parameters: usize) {
        self.definitions.push(FlowDefinition { name, followed_parameters });
    }

    /// Notes that the variable with this name may be written.
    pub(super) fn may_write(&mut self, name: &'a [u8]) {
        self.flows.push((Place::Symbol(name), Place::Written));
    }

    /// Notes that the initial value of `holder` has the address of `target`. If the target is a variable that can be
    /// written, then the holder leads to state that changes, and so it counts as written too.
    pub(super) fn hold_address(&mut self, holder: &'a [u8], target: &'a [u8], is_target_writable: bool) {
        if starts_with_any(holder, &LIST_PREFIXES) {
            return;
        }
        self.may_write(target);
        if is_target_writable {
            self.may_write(holder);
        }
    }
}

/// A place as seen from inside a function's body. `V` identifies a register or another value of that body.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum BodyPlace<'a, V> {
    Outer(Place<'a>),
    Value(V),
}

/// The flows in one function's body.
pub(super) struct BodyFlows<'a, V> {
    targets: HashMap<BodyPlace<'a, V>, Vec<BodyPlace<'a, V>>>,
}

impl<'a, V: Copy + Eq + Hash> BodyFlows<'a, V> {
    pub(super) fn new() -> Self {
        Self { targets: HashMap::default() }
    }

    pub(super) fn add(&mut self, from: BodyPlace<'a, V>, to: BodyPlace<'a, V>) {
        self.targets.entry(from).or_default().push(to);
    }

    /// Adds to `file` each flow that enters the body and leaves it again.
    pub(super) fn finish(self, file: &mut AddressFlows<'a>) {
        for (source, first_targets) in &self.targets {
            let BodyPlace::Outer(source) = *source else { continue };
            let mut pending = first_targets.clone();
            let mut seen = HashSet::default();
            while let Some(place) = pending.pop() {
                match place {
                    _ if !seen.insert(place) => {}
                    BodyPlace::Outer(target) => file.flows.push((source, target)),
                    BodyPlace::Value(_) => pending.extend(self.targets.get(&place).into_iter().flatten()),
                }
            }
        }
    }
}
