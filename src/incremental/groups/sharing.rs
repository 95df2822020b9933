//! Decides which definitions several jobs may share and yet be optimised apart. Every other definition *connects* all
//! that use it, which must then be optimised in one job.
//!
//! An incremental link calls [`SharingRules::classify`] before it divides a program into jobs, and must get the same
//! code as a *whole link*, which does LTO on the whole program at once. LLVM optimises a definition with what it knows
//! of all its uses, and each use with what it knows of the definition. [`Sharing`] lists the kinds of definition for
//! which one job can be shown as much as a whole link knows, and no more.
//!
//! The *review* later checks these decisions on the optimised code, and the *join* links all jobs' objects. A *table*
//! is a variable that holds function pointers. A *root* is a definition that the image needs whatever refers to it. A
//! *live* definition is one that the image needs, and a *preserved* one keeps a visible symbol during LTO.
//!
//! One job *owns* each definition and compiles it, and other jobs may *borrow* a copy, its value or its type. The
//! *second cut* makes code generation a job of its own, and only with it does a link get to see the optimised bitcode.

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        conventions, order,
        program::{Id, Program},
    },
    arguments, specialisation, tables,
};
use crate::{
    backend::LtoTraits,
    base::{Result, Vendor},
    format::bitcode::{FunctionAttribute, Kind, Linkage},
};

/// From this many bytes on, reading a constant for each job that uses it would cost more than optimising apart saves.
const HUGE_CONSTANT: u64 = 64 << 10;

/// LLVM turns a copy of at most this many bytes into a load and a store.
const LARGEST_SCALAR: u64 = 8;

/// AMD's code generation turns a longer copy into a loop, so no single access has more bytes than this.
const WIDEST_AMD_ACCESS: u64 = 1024;

/// The most instructions that a function of the CPU device may have to count as inlinable.
const LARGEST_CPU_HELPER: usize = 40;
/// The most instructions that a GPU's function may have to count as inlinable. For GPUs, LLVM inlines eleven times as
/// much.
const LARGEST_GPU_HELPER: usize = 200;

/// How a job gets a definition that other jobs need too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    /// The definition cannot be shared, so all its users are optimised together.
    Connects(ConnectionReason),
    /// The job refers to the kernel by its symbol. No code calls the kernel.
    Kernel,
    /// The job is shown the type of a variable that the host may read and write, and of which LLVM knows no more.
    OpaqueVariable,
    /// The job is shown the value of an exported constant.
    ExportedConstant,
    /// The job gets the value of a constant that holds no address.
    PlainConstant,
    /// The job gets a copy of a small function, and must inline every call of it.
    Helper,
    /// The job gets a copy of clang's function that ends the program. Its callers learn nothing from its body.
    Terminator,
    /// The function is called only through tables, whose jobs refer to it by its symbol.
    TableFunction,
    /// The job gets a copy of the one shared variable that the functions in tables use.
    TableSharedMemory,
    /// The job refers to a string with an OpenMP region's name, which differs between checkouts. The join compiles it.
    RegionName,
}

/// Why a definition connects its users.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum ConnectionReason {
    /// LLVM sees every use of the variable, and may fold, shrink or remove it.
    PrivateVariable,
    /// LLVM lays out shared memory for all the kernels that use it.
    SharedMemory,
    /// LLVM may raise the variable's alignment for one user, and the other users would gain from that.
    Alignment,
    /// A job would not know as much about the variable's size as a whole link does.
    Size,
    /// Code generation may fold a load from the constant, and by then only the owner's job has the value.
    FoldedLate,
    /// The constant has [`HUGE_CONSTANT`] bytes or more, or its size is unknown.
    HugeConstant,
    /// The function has its address taken, so LLVM may turn an indirect call into a direct one.
    Address,
    /// An alias must be in the same module as the definition that it stands for.
    Alias,
    /// A constructor or destructor leads to the definition, and LLVM may run a constructor at link time.
    Constructor,
    /// The function may remain after inlining, and is then optimised for all its callers.
    NotInlined,
    /// LLVM may learn something from all the function's calls: what they pass, or that none uses the result.
    SimilarCalls,
    /// A caller of the function may be inlined itself, and a job might do the two steps in another order.
    InlinedCaller,
    /// The definition could be shared, were it not for the given definition that it uses.
    Through(Id),
}

impl ConnectionReason {
    /// Completes a sentence that starts with the definition's name.
    pub(super) fn describe(self, program: &Program<'_, '_>) -> String {
        let fixed = match self {
            Self::PrivateVariable => "is a variable of which LLVM sees every use",
            Self::SharedMemory => "is shared memory",
            Self::Alignment => "may be aligned further for one of its users",
            Self::Size => "is a variable whose size LLVM would judge differently in another job",
            Self::FoldedLate => "is a constant whose value code generation may need",
            Self::HugeConstant => "is too large to show to each job",
            Self::Address => "has its address taken",
            Self::Alias => "is an alias or has one",
            Self::Constructor => "is within reach of a constructor or destructor",
            Self::NotInlined => "may not be inlined everywhere",
            Self::SimilarCalls => "may be optimised for what all its calls have in common",
            Self::InlinedCaller => "has a caller that may be inlined itself",
            Self::Through(used) => return format!("uses {}", program.name(used)),
        };
        fixed.to_owned()
    }
}

/// The definitions that were taken for shareable until a later check showed that they are not, each with the reason.
pub(in super::super) type UnshareableDefinitions = HashMap<Id, ConnectionReason>;

/// Decides the [`Sharing`] of each definition.
pub(super) struct SharingRules<'r, 'u, 'a> {
    pub(super) program: &'r Program<'u, 'a>,
    pub(super) lto: &'r LtoTraits,
    pub(super) unshareable: &'r UnshareableDefinitions,
}

impl SharingRules<'_, '_, '_> {
    /// How each live definition is shared.
    pub(super) fn classify(&self) -> Result<HashMap<Id, Sharing>> {
        let program = self.program;
        let constructors = program.live().filter(|&id| conventions::is_constructor_list(program.global(id)));
        // LLVM runs constructors at link time where it can, and stores what they do in the variables' initial values.
        let constructed = program.reachable_from(constructors);
        let copies_memory = copies_memory(program)?;

        let mut sharing = HashMap::default();
        for id in program.live() {
            let has_alias = program.uses(id).iter().any(|usage| program.global(usage.user).kind == Kind::Alias);
            let kind = match program.global(id).kind {
                _ if let Some(&connection) = self.unshareable.get(&id) => Sharing::Connects(connection),
                _ if constructed.contains(&id) => Sharing::Connects(ConnectionReason::Constructor),
                _ if has_alias => Sharing::Connects(ConnectionReason::Alias),
                Kind::Alias | Kind::IFunc => Sharing::Connects(ConnectionReason::Alias),
                Kind::Function if self.is_behind_table(id) => Sharing::TableFunction,
                Kind::Function => self.function_sharing(id)?,
                Kind::Variable => self.variable_sharing(id, copies_memory)?,
            };
            sharing.insert(id, kind);
        }
        if let Some(variable) = tables::shared_variable(program, &sharing, self.unshareable)? {
            sharing.insert(variable, Sharing::TableSharedMemory);
        }
        self.keep_only_complete_copies(&mut sharing);
        Ok(sharing)
    }

    /// Whether the function may be optimised apart from its callers, because they reach it only through tables. That no
    /// longer holds once it is listed as unshareable, as when the review finds that LLVM has made a call of it direct.
    fn is_behind_table(&self, function: Id) -> bool {
        tables::are_allowed(self.program, self.lto)
            && tables::is_table_function(self.program, function)
            && !self.unshareable.contains_key(&function)
    }

    fn function_sharing(&self, id: Id) -> Result<Sharing> {
        let program = self.program;
        let is_called = program.uses(id).iter().any(|usage| usage.is_call);
        Ok(if program.is_kernel(id) && program.is_preserved(id) && !is_called {
            Sharing::Kernel
        } else if program.has_address_taken(id) {
            Sharing::Connects(ConnectionReason::Address)
        } else if program.global(id).name == conventions::CALL_TERMINATE && !program.is_root(id) {
            Sharing::Terminator
        } else if !is_called || !self.is_likely_inlined(id)? {
            Sharing::Connects(ConnectionReason::NotInlined)
        } else if !arguments::are_the_same_in_every_job(program, id)? {
            Sharing::Connects(ConnectionReason::SimilarCalls)
        } else if self.may_be_inlined_late(id)? {
            Sharing::Connects(ConnectionReason::InlinedCaller)
        } else {
            Sharing::Helper
        })
    }

    /// Predicts whether LLVM inlines every call of the function as it is. The review checks that no call is left.
    fn is_likely_inlined(&self, function: Id) -> Result<bool> {
        let program = self.program;
        let global = program.global(function);
        Ok(match global.linkage {
            // LLVM does not inline a function that another image may replace.
            linkage if linkage.is_interposable() && program.is_root(function) => false,
            // The review could not check the prediction, since it would have neither a symbol nor the optimised
            // bitcode.
            _ if leaves_no_symbol(program, function) && self.lto.obstacle_to_second_cut.is_some() => false,
            // Indirect calls and shared memory concern the whole module, and are tracked only in a function's owner.
            _ if program.node(function).calls_indirectly || program.mentions_shared_memory(function) => false,
            // A static that is marked `used` stays in the image, as a kernel does.
            linkage if linkage.is_local() && program.is_root(function) => false,
            _ if program.is_kernel(function) => false,
            _ if program.has_attribute(function, FunctionAttribute::NoInline)? => false,
            _ => {
                let limit = if program.vendor == Vendor::Cpu { LARGEST_CPU_HELPER } else { LARGEST_GPU_HELPER };
                let is_small = program.node(function).instructions <= limit;
                program.has_attribute(function, FunctionAttribute::AlwaysInline)?
                    || (is_small && !specialisation::is_possible(program, function)?)
            }
        })
    }

    /// Whether a helper that several jobs need might be inlined only after one of its callers has been inlined.
    ///
    /// A whole link inlines the helper at its last call whatever that costs, and a job does not. If a job leaves a call
    /// in place, the helper survives and the review notices. It does not notice a call that is inlined later, in
    /// another function.
    fn may_be_inlined_late(&self, helper: Id) -> Result<bool> {
        let program = self.program;
        let callers = program.uses(helper);
        let goes_with_its_caller = callers.len() == 1 && !program.is_root(helper);
        if goes_with_its_caller || program.has_attribute(helper, FunctionAttribute::AlwaysInline)? {
            return Ok(false);
        }
        for caller in callers.iter().map(|usage| usage.user) {
            let is_never_called_by_name =
                program.uses(caller).is_empty() || program.is_kernel(caller) || self.is_behind_table(caller);
            if !is_never_called_by_name && !program.has_attribute(caller, FunctionAttribute::NoInline)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Decides how a variable is shared. `copies_memory` is the answer of [`copies_memory`].
    fn variable_sharing(&self, id: Id, copies_memory: bool) -> Result<Sharing> {
        let program = self.program;
        let global = program.global(id);
        let size = program.content(id).size;
        let is_replaceable = global.linkage.is_interposable() && program.is_preserved(id);
        let has_known_value = global.is_constant && !is_replaceable;
        let loses_size = self.lto.obstacle_to_second_cut.is_some() && size_affects_code_generation(program, id);
        // The widest access for which the target needs a variable to be aligned.
        let widest_access = if program.vendor == Vendor::Amd { 4 } else { 16 };
        let useful_alignment = 1 << size.unwrap_or(widest_access).clamp(1, widest_access).ilog2();

        Ok(if program.is_shared_memory(id) {
            Sharing::Connects(ConnectionReason::SharedMemory)
        } else if program.holds_build_id(id) {
            Sharing::RegionName
        } else if has_known_value && size.is_none_or(|size| size >= HUGE_CONSTANT) {
            Sharing::Connects(ConnectionReason::HugeConstant)
        } else if !program.is_plain_constant(id) && (!program.is_preserved(id) || global.is_thread_local) {
            Sharing::Connects(ConnectionReason::PrivateVariable)
        } else if copies_memory && self.may_be_copied(id)? {
            Sharing::Connects(ConnectionReason::Alignment)
        } else if has_known_value && self.may_be_folded_late(id)? {
            Sharing::Connects(ConnectionReason::FoldedLate)
        } else if program.is_plain_constant(id) {
            Sharing::PlainConstant
        } else if has_known_value {
            Sharing::ExportedConstant
        } else if global.alignment.is_none_or(|alignment| alignment < useful_alignment) {
            Sharing::Connects(ConnectionReason::Alignment)
        } else if is_replaceable || loses_size {
            Sharing::Connects(ConnectionReason::Size)
        } else {
            Sharing::OpaqueVariable
        })
    }

    /// Whether code generation may fold a load from the constant, in a job that by then has no copy of its value.
    fn may_be_folded_late(&self, constant: Id) -> Result<bool> {
        let program = self.program;
        if !self.lto.folds_loads_late(program.vendor) || program.is_copyable_constant(constant)? {
            return Ok(false);
        }
        // A string is passed on more often than it is read, and a table of addresses holds nothing to compute with.
        Ok(program.content(constant).text.is_empty() && program.node(constant).references.is_empty())
    }

    /// Whether the variable may be the source of a copy in memory. LLVM may then drop the copy and use the variable in
    /// its place, for which it raises the variable's alignment. Only the job that owns the variable can do that.
    fn may_be_copied(&self, variable: Id) -> Result<bool> {
        if self.program.content(variable).size.is_some_and(|size| size <= LARGEST_SCALAR && size.is_power_of_two()) {
            return Ok(false);
        }
        let used = self.program.address_use(variable)?;
        Ok(used.is_copied || used.escapes)
    }

    /// Stops sharing each copied definition that leads to one that cannot be shared, or to a cycle of copies. A job
    /// that gets a copy also needs all that the copy uses.
    fn keep_only_complete_copies(&self, sharing: &mut HashMap<Id, Sharing>) {
        let program = self.program;
        let is_copied =
            |id: &Id| matches!(sharing[id], Sharing::Helper | Sharing::Terminator | Sharing::ExportedConstant);
        let may_block = |id: &Id| is_copied(id) || matches!(sharing[id], Sharing::Connects(_));
        let blocking_targets = |id: Id| program.targets(id).map(|(target, _)| target).filter(may_block);
        let copies: Vec<Id> = program.live().filter(is_copied).collect();
        let complete: HashSet<Id> = order::bottom_up(&copies, blocking_targets).into_iter().collect();

        let mut connections = Vec::new();
        for &copy in copies.iter().filter(|copy| !complete.contains(copy)) {
            let obstacle = blocking_targets(copy).find(|target| !complete.contains(target));
            connections.push((copy, Sharing::Connects(ConnectionReason::Through(obstacle.unwrap_or(copy)))));
        }
        sharing.extend(connections);
    }
}

/// Whether any code of the program copies memory, with an intrinsic or for a `byval` argument.
fn copies_memory(program: &Program<'_, '_>) -> Result<bool> {
    for function in program.live().filter(|&id| program.global(id).kind == Kind::Function) {
        if program.mentions(function).any(|(callee, _)| conventions::is_memory_copy(program.global(callee))) {
            return Ok(true);
        }
        // A kernel's `byval` arguments come from the host, so no code of the program copies them.
        if !program.is_kernel(function) && program.units[function.unit].graph.takes_copy_of_memory(function.index)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether AMD's code generation may make use of the variable's size. It concludes that a store of more bytes than the
/// variable has cannot change it, and may then load the variable into a scalar register.
pub(super) fn size_affects_code_generation(program: &Program<'_, '_>, variable: Id) -> bool {
    program.vendor == Vendor::Amd && program.content(variable).size.is_none_or(|size| size < WIDEST_AMD_ACCESS)
}

/// Whether a helper could survive inlining without a symbol in the object to show for it. Private linkage leaves no
/// symbol, and OpenMP's optimiser makes private copies of functions.
pub(super) fn leaves_no_symbol(program: &Program<'_, '_>, helper: Id) -> bool {
    program.global(helper).linkage == Linkage::Private || program.is_openmp
}
