//! Works out which functions and variables the code of one device link can use, so that the checks ignore dead code.
//!
//! The search starts at the kernels and variables that the host registers, and follows references as a linker's garbage
//! collection does. A *member* is one piece of device code in the link, and is identified here by its index. A member
//! is *pulled* if it was taken from a library only because other device code needs it.
//!
//! A member's `unit` is the object file that it comes from, and the unit's *entries* are clang's records of the kernels
//! and variables to register. The *prevailing* definition of a name is the one that a linker would choose. `kind` is
//! the link's language: OpenMP, CUDA or HIP.

use std::cell::LazyCell;

use foldhash::{HashMap, HashSet};

use crate::{
    base::{OffloadKind, Prevailing},
    format::payload::{self, Access, SymbolNode, names},
    link::{members::DeviceMember, nvcc},
};

/// OpenMP's device code reaches a `declare target link` variable through a pointer. The pointer's name is the
/// variable's name with this suffix.
pub(super) const LINK_POINTER_SUFFIX: &[u8] = b"_decl_tgt_ref_ptr";

/// Identifies a function or variable by the index of its member, and its index in that member's graph.
type NodeId = (usize, usize);

/// The functions and variables of a link that the host's registered kernels and variables lead to.
pub(super) struct Reachability<'r, 'a> {
    members: &'r [DeviceMember<'r, 'a>],
    /// The reference graph of each member, in the order of `members`.
    graphs: Vec<Vec<SymbolNode<'a>>>,
    prevailing: Prevailing<'a, NodeId>,
    /// The prevailing definition of each name that is reached, or the references to it if nothing defines it.
    reached: HashSet<NodeId>,
}

impl<'r, 'a> Reachability<'r, 'a> {
    /// Searches from the members that are not pulled. The search reads all the code, so callers put it off until
    /// something looks suspicious.
    pub(super) fn of(members: &'r [DeviceMember<'r, 'a>], kind: OffloadKind) -> Self {
        Self::from_roots(members, kind, |member| member.pulled.is_none())
    }

    /// Searches from the members that the host loads, which are those that `is_loaded` accepts.
    pub(super) fn from_roots(
        members: &'r [DeviceMember<'r, 'a>],
        kind: OffloadKind,
        is_loaded: impl Fn(&DeviceMember<'r, 'a>) -> bool,
    ) -> Self {
        let graph_of = |member: &DeviceMember<'r, 'a>| {
            payload::symbol_graph(member.code.image.bytes, &member.unit.likely_symbols(member.code).unwrap_or_default())
        };
        let graphs: Vec<Vec<SymbolNode<'a>>> = members.iter().map(graph_of).collect();
        let mut prevailing = Prevailing::default();
        let mut roots: Vec<NodeId> = Vec::new();
        for (member_index, (member, graph)) in members.iter().zip(&graphs).enumerate() {
            let entry_names: HashSet<&[u8]> = member.unit.entries_of(kind).map(|entry| entry.name).collect();
            for (node_index, node) in graph.iter().enumerate() {
                let Some(strength) = node.strength else { continue };
                if !node.is_local {
                    prevailing.define(node.name, strength, (member_index, node_index));
                }
                // An object from nvcc or HIP's old driver (clang without `--offload-new-driver`) does not list what it
                // registers, so all of its kernels and writable global variables count.
                let is_global_variable = !node.is_local && node.access != Access::None;
                let is_registered_by_constructor =
                    member.unit.registers_itself() && (node.is_kernel || is_global_variable);
                if is_loaded(member) && (is_registered_by_constructor || entry_names.contains(node.name)) {
                    roots.push((member_index, node_index));
                }
            }
        }
        let reached = follow_references(&graphs, &prevailing, roots);
        Self { members, graphs, prevailing, reached }
    }

    /// Whether the link uses this member's own definition of the name.
    pub(super) fn uses_definition(&self, member: usize, name: &[u8]) -> bool {
        self.used_definitions(member).any(|node| node.name == name)
    }

    /// Lists the user's variables in this member that the link uses, and that the device or the host can write.
    pub(super) fn writable_variables(&self, member: usize) -> impl Iterator<Item = &'a [u8]> {
        let unit = self.members[member].unit;
        let is_writable = move |node: &&SymbolNode<'a>| match node.access {
            Access::None => false,
            Access::ByHost => unit.lets_host_write(node.name),
            Access::ByDevice => true,
        };
        // A cubin from nvcc does not show which variables are `const`, but the host side of its object does.
        let constants = LazyCell::new(|| nvcc::ConstVariables::of(unit));
        let names = self.used_definitions(member).filter(is_writable).map(|node| node.name);
        names.filter(move |name| is_user_variable(name) && !unit.is_cuda_device_runtime() && !constants.contains(name))
    }

    /// Lists the names that the reachable code of this member uses, and that no member defines.
    pub(super) fn undefined_names(&self, member: usize) -> impl Iterator<Item = &'a [u8]> {
        self.reached_nodes(member).filter(|node| node.strength.is_none()).map(|node| node.name)
    }

    /// Lists the global functions and constants that lead to one of the `variables`, be they reached or not. Each comes
    /// with the first variable that it leads to.
    pub(super) fn users_of(&self, variables: &[&'a [u8]]) -> Vec<(&'a [u8], &'a [u8])> {
        let node = |(member, index): NodeId| &self.graphs[member][index];
        let mut users: HashMap<NodeId, Vec<NodeId>> = HashMap::default();
        let mut by_name: HashMap<&[u8], Vec<NodeId>> = HashMap::default();
        for (member, graph) in self.graphs.iter().enumerate() {
            for (index, user) in graph.iter().enumerate() {
                by_name.entry(user.name).or_default().push((member, index));
                for &referent in &user.references {
                    let referent = resolve(&self.graphs, &self.prevailing, (member, referent));
                    users.entry(referent).or_default().push((member, index));
                }
            }
        }
        let mut seen = HashSet::default();
        let mut found = Vec::new();
        for &variable in variables {
            let mut pending = by_name.remove(variable).unwrap_or_default();
            while let Some(id) = pending.pop() {
                if !seen.insert(id) {
                    continue;
                }
                pending.extend(users.get(&id).into_iter().flatten());
                if !node(id).is_local && node(id).strength.is_some() && node(id).access == Access::None {
                    found.push((node(id).name, variable));
                }
            }
        }
        found
    }

    fn used_definitions(&self, member: usize) -> impl Iterator<Item = &SymbolNode<'a>> {
        self.reached_nodes(member).filter(|node| node.strength.is_some())
    }

    fn reached_nodes(&self, member: usize) -> impl Iterator<Item = &SymbolNode<'a>> {
        let nodes = self.graphs[member].iter().enumerate();
        nodes.filter(move |&(index, _)| self.reached.contains(&(member, index))).map(|(_, node)| node)
    }
}

/// Returns the node that a reference leads to. A name that is not local leads to its prevailing definition.
fn resolve(
    graphs: &[Vec<SymbolNode<'_>>],
    prevailing: &Prevailing<'_, NodeId>,
    id @ (member, index): NodeId,
) -> NodeId {
    let node = &graphs[member][index];
    if node.is_local { id } else { prevailing.get(node.name).map_or(id, |(definition, _)| definition) }
}

/// Returns every node that the roots lead to.
fn follow_references(
    graphs: &[Vec<SymbolNode<'_>>],
    prevailing: &Prevailing<'_, NodeId>,
    roots: Vec<NodeId>,
) -> HashSet<NodeId> {
    let mut pending = roots;
    let mut reached = HashSet::default();
    while let Some(reference) = pending.pop() {
        let (member, index) = resolve(graphs, prevailing, reference);
        if reached.insert((member, index)) {
            pending.extend(graphs[member][index].references.iter().map(|&referent| (member, referent)));
        }
    }
    reached
}

/// Whether a variable of this name may hold the user's state. The toolchain's variables do not, and neither do the
/// tables that are known never to be written.
pub(super) fn is_user_variable(name: &[u8]) -> bool {
    !is_toolchain_variable(name) && !is_fixed_table(name)
}

/// Whether the variable belongs to a compiler or a runtime, which expect one copy in each image.
///
/// The pointer to an OpenMP `link` variable counts, since all its copies lead to the same variable. NVSHMEM's state
/// counts too, since NVSHMEM sets it up in each image.
fn is_toolchain_variable(name: &[u8]) -> bool {
    const RESERVED_PREFIXES: [&str; 6] = ["__", ".", "llvm.", "DW.ref.", "_ZN4ompx", "nvshmemi_"];
    // nvcc puts this prefix before the names of the user's static variables.
    const NVCC_STATIC_PREFIX: &[u8] = b"__nv_static_";
    // The headers declare these empty objects as weak. Unoptimised code passes their addresses, but never reads them.
    const BUILT_IN: [&[u8]; 4] = [b"threadIdx", b"blockIdx", b"blockDim", b"gridDim"];
    let is_reserved = RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        && !name.starts_with(NVCC_STATIC_PREFIX);
    is_reserved || BUILT_IN.contains(&name) || name.ends_with(LINK_POINTER_SUFFIX)
}

/// Whether the variable is never written although its code does not say so. A cubin has its virtual tables and type
/// information among the writable data, and cuRAND's headers define their tables without `const`.
fn is_fixed_table(name: &[u8]) -> bool {
    const CURAND_TABLES: [&str; 2] = ["precalc_xorwow_", "mrg32k3aM"];
    let name_in_source = names::without_build_namespaces(&names::readable(name));
    // The Itanium C++ ABI names a virtual table `_ZTV`, a table of those `_ZTT`, a construction virtual table `_ZTC`,
    // type information `_ZTI`, and a type's name `_ZTS`.
    let is_vtable_or_rtti = matches!(name, [b'_', b'Z', b'T', b'V' | b'T' | b'C' | b'I' | b'S', ..]);
    is_vtable_or_rtti || CURAND_TABLES.iter().any(|prefix| name_in_source.starts_with(prefix))
}
