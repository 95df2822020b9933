//! The variables that the code of one device link can use.

use std::cell::LazyCell;

use foldhash::HashSet;

use crate::{
    base::{OffloadKind, Prevailing},
    format::payload::{self, Access, SymbolNode, names},
    link::{members::DeviceMember, nvcc},
};

/// What follows a variable's name in that of the pointer by which OpenMP's device code reaches it.
pub(super) const LINK_POINTER_SUFFIX: &[u8] = b"_decl_tgt_ref_ptr";

/// A function or variable: the index of its member, and its own there.
type NodeId = (usize, usize);

/// What the kernels that the host can launch lead to, and the variables that the host can read and write.
pub(super) struct Reachability<'r, 'a> {
    members: &'r [DeviceMember<'r, 'a>],
    graphs: Vec<Vec<SymbolNode<'a>>>,
    reached: HashSet<NodeId>,
}

impl<'r, 'a> Reachability<'r, 'a> {
    /// This reads all the code, so it is for links in which something looks suspicious.
    pub(super) fn of(members: &'r [DeviceMember<'r, 'a>], kind: OffloadKind) -> Self {
        Self::from_roots(members, kind, |member| member.pulled.is_none())
    }

    /// The same if the host loads only the members for which `is_loaded` holds.
    pub(super) fn from_roots(
        members: &'r [DeviceMember<'r, 'a>],
        kind: OffloadKind,
        is_loaded: impl Fn(&DeviceMember<'r, 'a>) -> bool,
    ) -> Self {
        let graph = |member: &DeviceMember<'r, 'a>| {
            payload::symbol_graph(member.code.image.bytes, &member.unit.likely_symbols(member.code).unwrap_or_default())
        };
        let graphs: Vec<Vec<SymbolNode<'a>>> = members.iter().map(graph).collect();
        let mut prevailing = Prevailing::default();
        let mut pending: Vec<NodeId> = Vec::new();
        for (index, (member, graph)) in members.iter().zip(&graphs).enumerate() {
            let registered: HashSet<&[u8]> = member.unit.entries_of(kind).map(|entry| entry.name).collect();
            for (place, node) in graph.iter().enumerate() {
                let Some(strength) = node.strength else { continue };
                if !node.is_local {
                    prevailing.define(node.name, strength, (index, place));
                }
                let is_variable = !node.is_local && node.access != Access::None;
                let by_constructor = member.unit.registers_itself() && (node.is_kernel || is_variable);
                if is_loaded(member) && (by_constructor || registered.contains(node.name)) {
                    pending.push((index, place));
                }
            }
        }

        let mut reached = HashSet::default();
        while let Some(named @ (member, place)) = pending.pop() {
            let node = &graphs[member][place];
            let outside = prevailing.get(node.name).filter(|_| !node.is_local);
            let (member, place) = outside.map_or(named, |(definition, _)| definition);
            if reached.insert((member, place)) {
                pending.extend(graphs[member][place].references.iter().map(|&target| (member, target)));
            }
        }
        Self { members, graphs, reached }
    }

    /// Whether the link uses this member's own definition of the name.
    pub(super) fn has(&self, member: usize, name: &[u8]) -> bool {
        self.nodes_of(member).any(|node| node.name == name)
    }

    /// The user's variables in this member that the link uses, and that the device or the host can write.
    pub(super) fn writable_variables(&self, member: usize) -> impl Iterator<Item = &'a [u8]> {
        let unit = self.members[member].unit;
        let is_writable = move |node: &&SymbolNode<'a>| match node.access {
            Access::None => false,
            Access::ByHost => unit.lets_host_write(node.name),
            Access::ByDevice => true,
        };
        let constants = LazyCell::new(|| nvcc::ConstVariables::of(unit));
        let names = self.nodes_of(member).filter(is_writable).map(|node| node.name);
        names.filter(move |name| is_the_users(name) && !unit.is_cuda_device_runtime() && !constants.contains(name))
    }

    /// The names that the link's code in this member uses, and that no member defines.
    pub(super) fn undefined(&self, member: usize) -> impl Iterator<Item = &'a [u8]> {
        let nodes = self.graphs[member].iter().enumerate();
        let used =
            nodes.filter(move |&(place, node)| node.strength.is_none() && self.reached.contains(&(member, place)));
        used.map(|(_, node)| node.name)
    }

    fn nodes_of(&self, member: usize) -> impl Iterator<Item = &SymbolNode<'a>> {
        let nodes = self.graphs[member].iter().enumerate();
        nodes
            .filter(move |&(place, node)| node.strength.is_some() && self.reached.contains(&(member, place)))
            .map(|(_, node)| node)
    }
}

/// Whether the variable is neither the toolchain's nor known to be never written.
pub(super) fn is_the_users(name: &[u8]) -> bool {
    !is_toolchains(name) && !is_fixed_table(name)
}

/// Whether the variable belongs to a compiler or a runtime, which expect one in each image. The pointer to an OpenMP `link`
/// variable is such a one: all its copies lead to the same variable. So is NVSHMEM's state, which it sets up in each image.
fn is_toolchains(name: &[u8]) -> bool {
    const STARTS: [&str; 6] = ["__", ".", "llvm.", "DW.ref.", "_ZN4ompx", "nvshmemi_"];
    // The headers declare these empty objects as weak. Unoptimised code passes their addresses, but never reads them.
    const BUILT_IN: [&[u8]; 4] = [b"threadIdx", b"blockIdx", b"blockDim", b"gridDim"];
    let is_reserved =
        STARTS.iter().any(|start| name.starts_with(start.as_bytes())) && !name.starts_with(b"__nv_static_");
    is_reserved || BUILT_IN.contains(&name) || name.ends_with(LINK_POINTER_SUFFIX)
}

/// Whether the variable is never written although its code does not say so. A cubin has its virtual tables and type
/// information among the writable data, and cuRAND's headers define their tables without `const`.
fn is_fixed_table(name: &[u8]) -> bool {
    const CURAND_TABLES: [&str; 2] = ["precalc_xorwow_", "mrg32k3aM"];
    let in_source = names::without_build_namespaces(&names::readable(name));
    let is_of_a_class = matches!(name, [b'_', b'Z', b'T', b'V' | b'T' | b'C' | b'I' | b'S', ..]);
    is_of_a_class || CURAND_TABLES.iter().any(|start| in_source.starts_with(start))
}
