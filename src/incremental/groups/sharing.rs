//! The list of what code may share and yet be optimised apart. Every other definition connects all that use it.
//!
//! LLVM optimises a definition with what it knows of all its uses, and each use with what it knows of the definition. An
//! entry in this list is a kind of definition for which one job can be shown as much as a whole link knows, and no more.

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        conventions, order,
        program::{Id, Program},
    },
    arguments::Arguments,
    tables,
};
use crate::{
    backend::LtoTraits,
    base::{Result, Vendor},
    format::bitcode::{FunctionAttribute, Kind, Linkage},
};

/// From this many bytes on, reading a constant for each job that uses it would cost more than optimising apart saves.
const HUGE_CONSTANT: u64 = 64 << 10;

/// How a job gets a definition that other jobs need too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    /// It cannot, so all users of the definition are optimised together.
    Connects(Bond),
    /// The job refers to the kernel by its symbol. No code calls it.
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
    /// The job refers to a string with an OpenMP region's real name, which is compiled by the join.
    RegionName,
}

/// Why a definition connects its users.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Bond {
    PrivateVariable,
    SharedMemory,
    Alignment,
    HugeConstant,
    Address,
    Alias,
    Constructor,
    NotInlined,
    KnownArguments,
    /// It would be in the list, but for this definition that it uses.
    Through(Id),
}

impl Bond {
    /// Completes a sentence that starts with the definition's name.
    pub(super) fn describe(self, program: &Program<'_, '_>) -> String {
        let fixed = match self {
            Self::PrivateVariable => "is a variable of which LLVM sees every use",
            Self::SharedMemory => "is shared memory",
            Self::Alignment => "may be aligned further for one of its users",
            Self::HugeConstant => "is too large to show to each job",
            Self::Address => "has its address taken",
            Self::Alias => "is an alias or has one",
            Self::Constructor => "is within reach of a constructor or destructor",
            Self::NotInlined => "may not be inlined everywhere",
            Self::KnownArguments => "may be optimised for the arguments that all its callers pass",
            Self::Through(used) => return format!("uses {}", program.name(used)),
        };
        fixed.to_owned()
    }
}

/// The definitions that were in the list until the optimised code showed that they do not belong there.
pub(in super::super) type Cautions = HashMap<Id, Bond>;

pub(super) struct SharingRules<'r, 'u, 'a> {
    pub(super) program: &'r Program<'u, 'a>,
    pub(super) lto: &'r LtoTraits,
    pub(super) cautions: &'r Cautions,
}

impl SharingRules<'_, '_, '_> {
    /// How each live definition is shared.
    pub(super) fn classify(&self) -> Result<HashMap<Id, Sharing>> {
        let program = self.program;
        let constructors = program.live().filter(|&id| conventions::is_constructor_list(program.global(id)));
        // LLVM runs constructors at link time where it can, and stores what they do in the variables' initial values.
        let constructed = program.reachable_from(constructors);
        let allows_tables = tables::are_allowed(program, self.lto);
        let mut arguments = Arguments::new(program);

        let mut sharing = HashMap::default();
        for id in program.live() {
            let has_alias = program.uses(id).iter().any(|it| program.global(it.user).kind == Kind::Alias);
            let kind = match program.global(id).kind {
                _ if let Some(&bond) = self.cautions.get(&id) => Sharing::Connects(bond),
                _ if constructed.contains(&id) => Sharing::Connects(Bond::Constructor),
                _ if has_alias => Sharing::Connects(Bond::Alias),
                Kind::Alias | Kind::IFunc => Sharing::Connects(Bond::Alias),
                Kind::Function if allows_tables && tables::is_table_function(program, id) => Sharing::TableFunction,
                Kind::Function => self.of_function(id, &mut arguments)?,
                Kind::Variable => self.of_variable(id),
            };
            sharing.insert(id, kind);
        }
        if let Some(variable) = tables::shared_variable(program, &sharing, self.cautions)? {
            sharing.insert(variable, Sharing::TableSharedMemory);
        }
        self.keep_only_complete_copies(&mut sharing);
        Ok(sharing)
    }

    fn of_function(&self, id: Id, arguments: &mut Arguments<'_, '_, '_>) -> Result<Sharing> {
        let program = self.program;
        let is_called = program.uses(id).iter().any(|it| it.is_call);
        Ok(if program.is_kernel(id) && program.is_preserved(id) && !is_called {
            Sharing::Kernel
        } else if program.has_address_taken(id) {
            Sharing::Connects(Bond::Address)
        } else if program.global(id).name == conventions::CALL_TERMINATE && !program.is_root(id) {
            Sharing::Terminator
        } else if !is_called || !self.is_likely_inlined(id)? {
            Sharing::Connects(Bond::NotInlined)
        } else if !arguments.are_the_same_in_every_job(id)? {
            Sharing::Connects(Bond::KnownArguments)
        } else {
            Sharing::Helper
        })
    }

    /// This is a forecast, which the optimised code has to bear out. It also keeps out every function that is large
    /// enough for LLVM to make copies of it for certain arguments.
    fn is_likely_inlined(&self, function: Id) -> Result<bool> {
        let program = self.program;
        let global = program.global(function);
        let is_replaceable = matches!(global.linkage, Linkage::Weak | Linkage::LinkOnce) && program.is_root(function);
        let is_unverifiable = leaves_no_symbol(program, function) && self.lto.obstacle_to_second_cut.is_some();
        let is_unfit = program.node(function).calls_indirectly || program.mentions_shared_memory(function);
        let is_kept_static = global.linkage.is_local() && program.is_root(function);
        if is_replaceable || is_unverifiable || is_unfit || is_kept_static || program.is_kernel(function) {
            return Ok(false);
        }
        // For GPUs, LLVM inlines eleven times as much.
        let most_instructions = if program.vendor == Vendor::Cpu { 40 } else { 200 };
        let is_small = program.node(function).instructions <= most_instructions;
        Ok(!program.has_attribute(function, FunctionAttribute::NoInline)?
            && (is_small || program.has_attribute(function, FunctionAttribute::AlwaysInline)?))
    }

    fn of_variable(&self, id: Id) -> Sharing {
        let program = self.program;
        let global = program.global(id);
        let size = program.content(id).size;
        let is_replaceable = matches!(global.linkage, Linkage::Weak | Linkage::LinkOnce) && program.is_preserved(id);
        let has_known_value = global.is_constant && !is_replaceable;
        // The widest access for which the target needs a variable to be aligned.
        let widest_access = if program.vendor == Vendor::Amd { 4 } else { 16 };
        let useful_alignment = 1 << size.unwrap_or(widest_access).clamp(1, widest_access).ilog2();

        if program.is_shared_memory(id) {
            Sharing::Connects(Bond::SharedMemory)
        } else if program.holds_real_name(id) {
            Sharing::RegionName
        } else if has_known_value && size.is_none_or(|size| size >= HUGE_CONSTANT) {
            Sharing::Connects(Bond::HugeConstant)
        } else if program.is_plain_constant(id) {
            Sharing::PlainConstant
        } else if !program.is_preserved(id) || global.is_thread_local {
            Sharing::Connects(Bond::PrivateVariable)
        } else if has_known_value {
            Sharing::ExportedConstant
        } else if global.alignment.is_none_or(|alignment| alignment < useful_alignment) {
            Sharing::Connects(Bond::Alignment)
        } else {
            Sharing::OpaqueVariable
        }
    }

    /// A job that gets a copy also needs all that the copy uses. So that must be in the list too, and without a cycle.
    fn keep_only_complete_copies(&self, sharing: &mut HashMap<Id, Sharing>) {
        let program = self.program;
        let is_copied =
            |id: &Id| matches!(sharing[id], Sharing::Helper | Sharing::Terminator | Sharing::ExportedConstant);
        let is_open = |id: &Id| is_copied(id) || matches!(sharing[id], Sharing::Connects(_));
        let open_targets = |id: Id| program.targets(id).map(|(target, _)| target).filter(is_open);
        let copies: Vec<Id> = program.live().filter(is_copied).collect();
        let complete: HashSet<Id> = order::bottom_up(&copies, open_targets).into_iter().collect();

        let mut bonds = Vec::new();
        for &copy in copies.iter().filter(|copy| !complete.contains(copy)) {
            let obstacle = open_targets(copy).find(|target| !complete.contains(target));
            bonds.push((copy, Sharing::Connects(Bond::Through(obstacle.unwrap_or(copy)))));
        }
        sharing.extend(bonds);
    }
}

/// Whether an object would not show that a helper is still there. OpenMP's optimiser makes private copies of functions.
pub(super) fn leaves_no_symbol(program: &Program<'_, '_>, helper: Id) -> bool {
    program.global(helper).linkage == Linkage::Private || program.is_openmp
}
