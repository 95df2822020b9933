//! Gathers what a link knows about the use of its device variables, as a [`VariableRecord`].
//!
//! Only the link that makes an image has the inputs that show this. A library therefore stores its records for later
//! links, while a program works its own out only if a library has one of its variables.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use rayon::prelude::*;

use super::{FinishedDeviceLink, copies, host_access, writes};
use crate::{
    base::{Arena, ImageFormat, OffloadKind, Symbol},
    format::{
        host::{
            read,
            variable_record::{KnownUse, VariableRecord},
        },
        payload::{Access, ImageVariable, LinkedImage},
    },
    link::{
        check::reach::{LINK_POINTER_SUFFIX, Reachability, is_user_variable},
        members::DeviceMember,
    },
};

/// Returns a record for each language whose images have a variable that another image could share.
pub(in crate::link) fn records<'a>(links: &[FinishedDeviceLink<'_, 'a>], arena: &'a Arena) -> Vec<VariableRecord<'a>> {
    let record_of_kind = |kind| record(links.iter().filter(|link| link.variant.kind == kind), arena);
    OffloadKind::LINKED.into_iter().filter_map(record_of_kind).collect()
}

/// Returns the record of some device links of one language, or `None` if their images have no variable to share.
pub(super) fn record<'l, 'a: 'l>(
    links: impl IntoIterator<Item = &'l FinishedDeviceLink<'l, 'a>>,
    arena: &'a Arena,
) -> Option<VariableRecord<'a>> {
    let mut record = None;
    let mut written = HashSet::default();
    for link in links {
        let Some(image) = LinkedImage::read(link.image) else { continue };
        let variables: Vec<&ImageVariable<'a>> =
            image.variables.iter().filter(|variable| may_be_shared(variable, link)).collect();
        if variables.is_empty() {
            continue;
        }
        let record = record.get_or_insert_with(|| VariableRecord {
            images: Vec::new(),
            host_calls: host_access::of_link(link, arena),
            unwritten: BTreeMap::new(),
            functions_with_state: BTreeMap::new(),
        });
        record.images.push(image.id());

        let constants = constants_among(&variables, link.members);
        let needs_evidence =
            |variable: &&&ImageVariable<'a>| variable.access == Access::ByDevice && !constants.contains(variable.name);
        let names: BTreeSet<&[u8]> = variables.iter().filter(needs_evidence).map(|variable| variable.name).collect();
        let names = Vec::from_iter(names);
        let only_read = writes::only_read(link.members, &names, &link.memo(), arena);
        written.extend(names.iter().copied().filter(|name| !only_read.contains(name)));
        record.unwritten.extend(constants.into_iter().map(|name| (name, KnownUse::Constant)));
        record.unwritten.extend(only_read.into_iter().map(|name| (name, KnownUse::OnlyRead)));
        record.functions_with_state.extend(functions_with_state(link, &image, &written));
    }
    let mut record = record?;
    record.unwritten.retain(|name, _| !written.contains(name));
    record.images.sort_unstable();
    record.images.dedup();
    Some(record)
}

/// Lists the functions of a link for the CPU device that use one of the `written` variables or a `declare target link`
/// variable, each with that variable. The list is empty without link-time optimisation, since the image then shows
/// this.
fn functions_with_state<'a>(
    link: &FinishedDeviceLink<'_, 'a>,
    image: &LinkedImage<'a>,
    written: &HashSet<&[u8]>,
) -> Vec<(&'a [u8], &'a [u8])> {
    let has_bitcode = || link.members.iter().any(|member| member.code.image.format() == ImageFormat::Bitcode);
    let is_state = |name: &&[u8]| written.contains(name) || name.ends_with(LINK_POINTER_SUFFIX);
    let state: Vec<&[u8]> = image.variables.iter().map(|variable| variable.name).filter(is_state).collect();
    if !link.is_in_process || state.is_empty() || !has_bitcode() {
        return Vec::new();
    }
    let mut functions = Reachability::of(link.members, link.variant.kind).users_of(&state);
    functions.retain(|(name, _)| is_user_variable(name));
    functions
}

/// Whether the variable is the user's, and code outside the image may mean it. That code cannot name a variable that is
/// private to a source file, but on the CPU device it can call a function that uses one.
fn may_be_shared(variable: &ImageVariable<'_>, link: &FinishedDeviceLink<'_, '_>) -> bool {
    let is_private = variable.is_local && !copies::is_in_external_function(variable.name);
    (!is_private || link.is_in_process) && is_user_variable(variable.name)
}

/// Returns the variables whose host symbols show that they are `const`, which an image may not show.
fn constants_among<'a>(variables: &[&ImageVariable<'a>], members: &[DeviceMember<'_, 'a>]) -> HashSet<&'a [u8]> {
    let names: HashSet<&[u8]> = variables.iter().map(|variable| variable.name).collect();
    let is_wanted = |symbol: &Symbol<'a>| symbol.is_defined() && !symbol.function && names.contains(symbol.name);
    let owners = members.par_iter().filter(|member| member.unit.host_symbols.iter().any(is_wanted));
    let on_host = owners.flat_map_iter(|member| read::variables(member.unit.bytes));
    let constants = on_host.filter(|variable| variable.is_constant && names.contains(variable.name));
    constants.map(|variable| variable.name).collect()
}
