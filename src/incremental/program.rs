//! A set of bitcode modules with their names resolved, as the linker would resolve them for the whole program.
//!
//! Both cuts work on a [`Program`]: the first on the link's inputs, and the second on one optimised module. A *unit* is
//! one module. A definition is *preserved* if LTO must leave its symbol visible, a *root* if the image needs it
//! whatever refers to it, and *live* if a root leads to it.
//!
//! An incremental link *cuts* (divides) the program twice, before and after optimisation, into *parts* that are
//! compiled by separate jobs. A [`Refusal`] says why it cannot. A *build ID* is a piece of a symbol's name that clang
//! derives from where the source file lies. A *scaffold* is code that fatlink has added to a module to steer the
//! compiler.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::{Refusal, build_ids::BuildIds, conventions, shown};
use crate::{
    base::{Error, ImageFormat, Origin, Prevailing, Result, Strength, Vendor, llvm},
    format::{
        bitcode::{
            AddressUse, Bitcode, Flag, Flow, FunctionAttribute, Global, Graph, KeepList, Kind, Linkage, Node, Scaffold,
            VariableContent, Visibility,
        },
        host::read,
    },
};

/// From this many bytes on, a constant is in the image once even if nothing looks at its address.
const LARGE_CONSTANT: u64 = 256;

/// Identifies a global by the index of its unit and its index in that unit. IDs sort in link order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Id {
    pub(super) unit: usize,
    pub(super) index: usize,
}

/// One bitcode module, with the graph of references between its globals.
pub(super) struct BitcodeUnit<'u, 'a> {
    pub(super) origin: &'u Origin,
    pub(super) bytes: &'a [u8],
    pub(super) graph: Graph<'a>,
    /// A hash that tells the unit from the others, and stays the same after an edit and among other files.
    pub(super) identity: blake3::Hash,
    /// The hash of the unit's bitcode.
    pub(super) digest: blake3::Hash,
    /// The module flags (`llvm.module.flags`).
    pub(super) flags: Vec<Flag>,
    /// For each global that is not local, an index into [`Program::symbols`].
    symbols: Vec<Option<usize>>,
    /// What each global holds, if it is a variable.
    contents: Vec<VariableContent>,
    /// The data flow of each global that is a function. A flow is read when it is first needed.
    flows: Vec<OnceLock<Result<Box<Flow>>>>,
}

impl<'u, 'a> BitcodeUnit<'u, 'a> {
    /// Reads a module, and fails as unsupported if the module rules out a link in parts.
    pub(super) fn read(origin: &'u Origin, bytes: &'a [u8]) -> Result<Self> {
        if ImageFormat::of(bytes) != ImageFormat::Bitcode {
            return Err(Error::unsupported("its device code is not bitcode"));
        }
        if let Some(major) =
            read::producer(bytes).map(|producer| producer.llvm_major).filter(|&major| llvm::is_untested(major))
        {
            return Err(Error::unsupported(format!("it is from LLVM {major}, which is newer than those tested")));
        }
        if Bitcode::parse(bytes)?.is_thin()? {
            return Err(Error::unsupported("it is compiled for ThinLTO, which optimises differently"));
        }
        let graph = Graph::read(bytes)?;
        if let Some(obstacle) = conventions::obstacle(&graph) {
            return Err(Error::unsupported(obstacle));
        }
        if let Some(global) = graph.module.globals.iter().find(|global| conventions::needs_whole_image(global.name)) {
            return Err(Error::unsupported(format!("it uses {}, which concerns the whole image", shown(global.name))));
        }
        Ok(Self {
            origin,
            bytes,
            identity: blake3::hash(&graph.module.source_name),
            digest: blake3::hash(bytes),
            flags: graph.flags()?,
            symbols: Vec::new(),
            contents: graph.contents()?,
            flows: graph.nodes.iter().map(|_| OnceLock::new()).collect(),
            graph,
        })
    }
}

/// The result of resolving all the globals that have one name.
struct LinkedSymbol {
    /// The definition that prevails, or else the first body that is there for inlining.
    definition: Option<Id>,
    /// The narrowest visibility that any module gives the name.
    visibility: Visibility,
    /// Whether every module allows the linker to leave the symbol out of the image's exports.
    is_optional: bool,
}

/// Some units, and what a link of them would find out about their globals.
pub(super) struct Program<'u, 'a> {
    pub(super) units: Vec<BitcodeUnit<'u, 'a>>,
    /// The maker of the device, whose linker's rules apply.
    pub(super) vendor: Vendor,
    pub(super) build_ids: Arc<BuildIds>,
    symbols: Vec<LinkedSymbol>,
    /// The index into `symbols` for each name that is not local.
    by_name: HashMap<&'a [u8], usize>,
    /// The definitions that `llvm.used` or `llvm.compiler.used` tells LTO to keep.
    kept: HashMap<Id, KeepList>,
    /// The live definitions, each with the references to it.
    users: BTreeMap<Id, Vec<Use>>,
    /// Whether any live definition [makes an indirect call](Self::makes_indirect_call).
    pub(super) calls_indirectly: bool,
    /// Whether the program is for an OpenMP device, for which LTO runs OpenMP's optimiser too.
    pub(super) is_openmp: bool,
}

/// A reference to a definition.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub(super) user: Id,
    pub(super) is_call: bool,
}

impl<'u, 'a> Program<'u, 'a> {
    pub(super) fn read(inputs: &[(&'u Origin, &'a [u8])], vendor: Vendor) -> Result<Self, Refusal> {
        let read = |&(origin, bytes): &_| BitcodeUnit::read(origin, bytes).map_err(|error| error.within(origin));
        // The errors are looked at in link order, so that the reason does not depend on which thread was first.
        let units: Vec<Result<_>> = inputs.par_iter().map(read).collect();
        let mut units = units.into_iter().collect::<Result<Vec<_>>>().map_err(|error| Refusal::of_input(&error))?;
        let mut build_ids = BuildIds::new(vendor);
        // Units whose sources have the same name are told apart by counting them.
        let mut same_source: HashMap<blake3::Hash, u64> = HashMap::default();
        for unit in &mut units {
            let count = same_source.entry(unit.identity).or_default();
            *count += 1;
            unit.identity = blake3::keyed_hash(unit.identity.as_bytes(), &count.to_le_bytes());
            build_ids.add(&unit.graph.module, &unit.identity);
        }
        Self::link(units, vendor, Arc::new(build_ids))
    }

    /// Makes a program of one module, which LTO has made from some of this program's code.
    pub(super) fn optimised(&self, unit: BitcodeUnit<'u, 'a>) -> Result<Self, Refusal> {
        Self::link(vec![unit], self.vendor, Arc::clone(&self.build_ids))
    }

    fn link(units: Vec<BitcodeUnit<'u, 'a>>, vendor: Vendor, build_ids: Arc<BuildIds>) -> Result<Self, Refusal> {
        let mut program = Self {
            units,
            vendor,
            build_ids,
            symbols: Vec::new(),
            by_name: HashMap::default(),
            kept: HashMap::default(),
            users: BTreeMap::new(),
            calls_indirectly: false,
            is_openmp: false,
        };
        program.compare_flags()?;
        program.resolve_names()?;
        program.find_kept();
        program.find_users();
        let calls_indirectly = program.live().any(|id| program.makes_indirect_call(id));
        program.calls_indirectly = calls_indirectly;
        program.is_openmp = program.has_flag(conventions::OPENMP_DEVICE_FLAG);
        Ok(program)
    }

    /// Whether some unit has a module flag with this key.
    pub(super) fn has_flag(&self, key: &[u8]) -> bool {
        self.units.iter().flat_map(|unit| &unit.flags).any(|flag| flag.key == key)
    }

    /// Refuses module flags that conflict. LLVM would miss a conflict between units that share no job.
    fn compare_flags(&self) -> Result<(), Refusal> {
        let mut first: HashMap<&[u8], (&Flag, &Origin)> = HashMap::default();
        for BitcodeUnit { origin, flags, .. } in &self.units {
            for flag in flags {
                let (earlier, earlier_origin) = *first.entry(&flag.key).or_insert((flag, origin));
                if !flag.agrees_with(earlier) {
                    let key = shown(&flag.key);
                    return Err(Refusal::Expected(format!(
                        "{earlier_origin} and {origin} differ in the module flag {key}"
                    )));
                }
            }
        }
        Ok(())
    }

    fn resolve_names(&mut self) -> Result<(), Refusal> {
        let mut prevailing = Prevailing::default();
        for id in self.all_ids() {
            let global = *self.global(id);
            if global.linkage.is_local() {
                self.units[id.unit].symbols.push(None);
                continue;
            }
            let name = global.symbol_name();
            let number = *self.by_name.entry(name).or_insert(self.symbols.len());
            if number == self.symbols.len() {
                self.symbols.push(LinkedSymbol { definition: None, visibility: global.visibility, is_optional: true });
            }
            self.units[id.unit].symbols.push(Some(number));

            let symbol = &mut self.symbols[number];
            symbol.visibility = symbol.visibility.narrowest(global.visibility);
            if global.is_declaration {
                continue;
            }
            let Some(strength) = strength(&global) else {
                symbol.definition.get_or_insert(id);
                continue;
            };
            symbol.is_optional &= global.may_be_left_unexported();
            if let Some(earlier) = prevailing.define(name, strength, id) {
                let first = self.origin(earlier);
                let second = self.origin(id);
                return Err(Refusal::Expected(format!("{first} and {second} both define {}", self.name(id))));
            }
            symbol.definition = prevailing.get(name).map(|(definition, _)| definition);
        }
        if self.vendor == Vendor::Nvidia {
            self.export_by_prevailing_definitions();
        }
        Ok(())
    }

    /// Decides what is exported as clang-nvlink-wrapper does, by the definition that prevails alone. lld looks at every
    /// mention of a name.
    fn export_by_prevailing_definitions(&mut self) {
        for symbol in &mut self.symbols {
            let Some(id) = symbol.definition else { continue };
            let definition = &self.units[id.unit].graph.module.globals[id.index];
            symbol.visibility = definition.visibility;
            symbol.is_optional = definition.may_be_left_unexported();
        }
    }

    fn find_kept(&mut self) {
        for list in self.all_ids() {
            let Some(kind) = KeepList::named(self.global(list).name) else { continue };
            let members: Vec<Id> = self.targets(list).map(|(member, _)| member).collect();
            for member in members {
                if !is_dispensable(self.global(member)) {
                    let known = self.kept.entry(member).or_insert(kind);
                    *known = kind.max(*known);
                }
            }
        }
    }

    /// Finds the live definitions, and the references to each, by a walk from the roots.
    fn find_users(&mut self) {
        let mut pending: Vec<Id> = self.all_ids().filter(|&id| self.is_root(id)).collect();
        let mut users: BTreeMap<Id, Vec<Use>> = pending.iter().map(|&root| (root, Vec::new())).collect();
        while let Some(user) = pending.pop() {
            for (target, is_call) in self.targets(user) {
                let uses = users.entry(target).or_insert_with(|| {
                    pending.push(target);
                    Vec::new()
                });
                uses.push(Use { user, is_call });
            }
        }
        users.values_mut().for_each(|uses| uses.sort_by_key(|usage| (usage.user, usage.is_call)));
        self.users = users;
    }

    pub(super) fn ids(&self, unit: usize) -> impl Iterator<Item = Id> + use<> {
        (0..self.units[unit].graph.nodes.len()).map(move |index| Id { unit, index })
    }

    pub(super) fn all_ids(&self) -> impl Iterator<Item = Id> + use<> {
        Vec::from_iter((0..self.units.len()).map(|unit| self.ids(unit))).into_iter().flatten()
    }

    /// The definitions that the image needs, in link order.
    pub(super) fn live(&self) -> impl Iterator<Item = Id> + Clone {
        self.users.keys().copied()
    }

    pub(super) fn is_live(&self, id: Id) -> bool {
        self.users.contains_key(&id)
    }

    /// The references to a live definition, in link order.
    pub(super) fn uses(&self, id: Id) -> &[Use] {
        self.users.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Whether `user` has a reference to the live definition `id` that is a call, or one that is not, as `is_call`
    /// says.
    pub(super) fn has_use(&self, id: Id, user: Id, is_call: bool) -> bool {
        self.uses(id).binary_search_by_key(&(user, is_call), |usage| (usage.user, usage.is_call)).is_ok()
    }

    pub(super) fn global(&self, id: Id) -> &Global<'a> {
        &self.units[id.unit].graph.module.globals[id.index]
    }

    pub(super) fn node(&self, id: Id) -> &Node {
        &self.units[id.unit].graph.nodes[id.index]
    }

    pub(super) fn content(&self, id: Id) -> &VariableContent {
        &self.units[id.unit].contents[id.index]
    }

    pub(super) fn flow(&self, function: Id) -> Result<&Flow> {
        let unit = &self.units[function.unit];
        let flow = unit.flows[function.index].get_or_init(|| unit.graph.flow(function.index).map(Box::new));
        flow.as_deref().map_err(|error| error.clone().within(unit.origin))
    }

    pub(super) fn has_attribute(&self, function: Id, attribute: FunctionAttribute) -> Result<bool> {
        self.units[function.unit].graph.has_attribute(function.index, attribute)
    }

    pub(super) fn origin(&self, id: Id) -> &'u Origin {
        self.units[id.unit].origin
    }

    /// The global's name, for messages.
    pub(super) fn name(&self, id: Id) -> String {
        shown(self.global(id).name)
    }

    /// The globals of its own unit that a definition mentions, and whether it only calls each.
    pub(super) fn mentions(&self, id: Id) -> impl Iterator<Item = (Id, bool)> {
        self.node(id).references.iter().map(move |reference| (Id { index: reference.global, ..id }, reference.is_call))
    }

    /// The definitions that a definition refers to, and whether it only calls each.
    pub(super) fn targets(&self, id: Id) -> impl Iterator<Item = (Id, bool)> {
        // An alias stands for its own unit's definition, even if another prevails.
        let is_alias = self.global(id).kind == Kind::Alias;
        self.mentions(id).filter_map(move |(mentioned, is_call)| match is_alias {
            true => Some((mentioned, false)),
            false => Some((self.definition(mentioned)?, is_call)),
        })
    }

    /// The definitions that a function calls by their names.
    pub(super) fn callees(&self, function: Id) -> impl Iterator<Item = Id> {
        self.targets(function).filter(|&(_, is_call)| is_call).map(|(callee, _)| callee)
    }

    /// The definitions in `starts`, and all that they refer to at any depth.
    pub(super) fn reachable_from(&self, starts: impl Iterator<Item = Id>) -> BTreeSet<Id> {
        let mut pending: Vec<Id> = starts.collect();
        let mut reached = BTreeSet::new();
        while let Some(id) = pending.pop() {
            if reached.insert(id) {
                pending.extend(self.targets(id).map(|(target, _)| target));
            }
        }
        reached
    }

    /// The given functions, and all that call them at any depth.
    pub(super) fn with_all_callers(&self, functions: Vec<Id>) -> HashSet<Id> {
        self.with_all_users(functions, |usage| usage.is_call)
    }

    /// The definitions in `pending`, and all that lead to them through references that `followed` accepts.
    pub(super) fn with_all_users(&self, mut pending: Vec<Id>, followed: fn(&Use) -> bool) -> HashSet<Id> {
        let mut reached = HashSet::default();
        while let Some(id) = pending.pop() {
            if reached.insert(id) {
                pending.extend(self.uses(id).iter().filter(|usage| followed(usage)).map(|usage| usage.user));
            }
        }
        reached
    }

    /// Whether the definition calls through a pointer. A list of constructors does on an AMD GPU, where LLVM turns it
    /// into a kernel that calls them through pointers.
    pub(super) fn makes_indirect_call(&self, id: Id) -> bool {
        let becomes_kernel = self.vendor == Vendor::Amd && conventions::is_constructor_list(self.global(id));
        self.node(id).calls_indirectly || becomes_kernel
    }

    /// The definition that a link of the whole program would use for this global, if the bitcode has one.
    pub(super) fn definition(&self, id: Id) -> Option<Id> {
        self.symbol(id).map_or(Some(id), |symbol| symbol.definition)
    }

    /// The definition that prevails for a name that is not local.
    pub(super) fn definition_of(&self, name: &[u8]) -> Option<Id> {
        self.symbols[*self.by_name.get(name)?].definition
    }

    fn symbol(&self, id: Id) -> Option<&LinkedSymbol> {
        self.units[id.unit].symbols[id.index].map(|number| &self.symbols[number])
    }

    /// The visibility that the global has in the image. A local global becomes hidden if another part must know it.
    pub(super) fn visibility(&self, id: Id) -> Visibility {
        self.symbol(id).map_or(Visibility::Hidden, |symbol| symbol.visibility)
    }

    /// The list (`llvm.used` or `llvm.compiler.used`) that tells LTO to keep the definition.
    pub(super) fn kept_by(&self, id: Id) -> Option<KeepList> {
        self.kept.get(&id).copied()
    }

    /// Whether the definition stays visible during LTO, so that LLVM must reckon with uses that it cannot see.
    pub(super) fn is_preserved(&self, id: Id) -> bool {
        let is_stored = self.global(id).linkage != Linkage::AvailableExternally;
        self.symbol(id).is_some_and(|symbol| {
            let is_exported = symbol.visibility != Visibility::Hidden && !symbol.is_optional;
            symbol.definition == Some(id) && is_stored && (is_exported || self.kept.contains_key(&id))
        })
    }

    /// Whether the image must have the definition, whatever refers to it.
    pub(super) fn is_root(&self, id: Id) -> bool {
        let global = self.global(id);
        let is_list = global.linkage == Linkage::Appending && !global.is_keep_list();
        is_list || self.kept.contains_key(&id) || self.is_preserved(id)
    }

    pub(super) fn is_kernel(&self, id: Id) -> bool {
        self.global(id).is_kernel || conventions::is_target_region(self.global(id))
    }

    /// Whether the global is a function that is not a kernel.
    pub(super) fn is_device_function(&self, id: Id) -> bool {
        self.global(id).kind == Kind::Function && !self.is_kernel(id)
    }

    pub(super) fn has_address_taken(&self, id: Id) -> bool {
        self.uses(id).iter().any(|usage| !usage.is_call)
    }

    /// Whether a function can be entered in another way than by a direct call from the program's own code.
    pub(super) fn is_entry(&self, function: Id) -> bool {
        self.is_root(function) || self.has_address_taken(function)
    }

    pub(super) fn is_shared_memory(&self, id: Id) -> bool {
        self.vendor != Vendor::Cpu && self.global(id).is_shared_memory()
    }

    /// Whether the definition itself mentions shared memory, static or dynamic.
    pub(super) fn mentions_shared_memory(&self, id: Id) -> bool {
        self.mentions(id).any(|(mentioned, _)| self.is_shared_memory(mentioned))
    }

    /// Whether the global is a string with clang's own [build ID](BuildIds) in it, such as the name of an OpenMP
    /// region.
    pub(super) fn holds_build_id(&self, id: Id) -> bool {
        let is_movable = !self.kept.contains_key(&id)
            && self.uses(id).iter().all(|usage| self.global(usage.user).kind != Kind::Alias);
        matches!(self.build_ids.stable(&self.content(id).text), Cow::Owned(_)) && is_movable
    }

    /// Whether the global is a constant that holds no address, and that no other image can see.
    pub(super) fn is_plain_constant(&self, id: Id) -> bool {
        let global = self.global(id);
        let is_plain = global.is_constant && self.node(id).references.is_empty() && !global.is_thread_local;
        is_plain && !self.is_root(id) && !self.is_shared_memory(id)
    }

    /// Whether the global is a small constant that is only ever read, so that nothing can tell a copy from the
    /// original.
    pub(super) fn is_copyable_constant(&self, id: Id) -> Result<bool> {
        let is_small = self.content(id).size.is_some_and(|size| size < LARGE_CONSTANT);
        Ok(self.is_plain_constant(id) && is_small && !self.address_use(id)?.escapes)
    }

    /// What the live code and data do with a variable's address. The search stops at the first user that lets the
    /// address escape.
    pub(super) fn address_use(&self, variable: Id) -> Result<AddressUse> {
        let mut all = AddressUse::default();
        let mut seen = HashSet::default();
        for user in self.uses(variable).iter().map(|usage| usage.user).filter(|&user| seen.insert(user)) {
            if self.global(user).kind == Kind::Function {
                let addresses = self.flow(user)?.addresses.iter();
                let of_variable =
                    addresses.filter(|&(&index, _)| self.definition(Id { index, ..user }) == Some(variable));
                all = of_variable.fold(all, |all, (_, &usage)| all.and(usage));
            } else {
                all.escapes = true;
            }
            if all.escapes {
                break;
            }
        }
        Ok(all)
    }
}

/// How firmly a definition holds its name, or `None` for a body that is only there for inlining.
fn strength(definition: &Global<'_>) -> Option<Strength> {
    Some(match definition.linkage {
        Linkage::AvailableExternally => return None,
        _ if definition.in_comdat => Strength::Weak,
        Linkage::External => Strength::Strong,
        Linkage::Common if conventions::is_openmp_lock(definition) => Strength::Common,
        // The largest common definition wins, but sizes are not known exactly here. A second definition therefore
        // counts as a duplicate.
        Linkage::Common => Strength::Strong,
        _ => Strength::Weak,
    })
}

/// Whether the global is listed as used only for the sake of a step that is over: a scaffold of fatlink's, or clang's
/// list for loading members from libraries.
fn is_dispensable(global: &Global<'_>) -> bool {
    let is_scaffold = global.name.starts_with(Scaffold::PREFIX.as_bytes());
    is_scaffold || conventions::source_name(global.name) == conventions::USED_BY_HOST
}
