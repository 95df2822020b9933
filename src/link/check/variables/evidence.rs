//! Gathers what a link knows about the use of its device variables, as a [`VariableRecord`].
//!
//! A variable that two images hold exists twice, which does harm only if it is written. Only the link that makes an
//! image has the inputs that show whether it is. A library therefore stores its records for later links, while a
//! program works its own out only if a library has one of its variables.

use std::collections::BTreeSet;

use foldhash::HashSet;
use rayon::prelude::*;

use super::{FinishedDeviceLink, copies, cpu_device, host_access, writes};
use crate::{
    base::{Arena, OffloadKind, Symbol},
    format::{
        host::{
            read,
            variable_record::{KnownUse, VariableRecord},
        },
        payload::{Access, ImageVariable, LinkedImage},
    },
    link::{check::reach::is_user_variable, members::DeviceMember},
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
        let record = record.get_or_insert_with(|| VariableRecord::new(host_access::of_link(link, arena)));
        record.images.push(image.id());
        record.device_only.extend(without_host_symbols(&variables, link.members));

        let constants = constants_among(&variables, link.members);
        let writable = variables.iter().filter(|variable| variable.access == Access::ByDevice);
        let writable: BTreeSet<&[u8]> =
            writable.map(|variable| variable.name).filter(|name| !constants.contains(name)).collect();
        let mappable = mappable_variables(link);
        let candidates: Vec<&[u8]> = writable.iter().copied().filter(|name| !mappable.contains(name)).collect();
        let only_read = writes::only_read(link.members, &candidates, &link.memo(), arena);
        written.extend(writable.into_iter().filter(|name| !only_read.contains(name)));
        record.unwritten.extend(constants.into_iter().map(|name| (name, KnownUse::Constant)));
        record.unwritten.extend(only_read.into_iter().map(|name| (name, KnownUse::OnlyRead)));
        record.functions_with_state.extend(cpu_device::functions_with_state(link, &image, &written));
    }
    let mut record = record?;
    record.unwritten.retain(|name, _| !written.contains(name));
    record.images.sort_unstable();
    record.images.dedup();
    Some(record)
}

/// Whether the variable is the user's, and code outside the image may use it too. That code cannot name a variable that
/// is private to a source file, but on the CPU device it can call a function that uses one.
fn may_be_shared(variable: &ImageVariable<'_>, link: &FinishedDeviceLink<'_, '_>) -> bool {
    let is_private = variable.is_local && !copies::is_in_external_function(variable.name);
    (!is_private || link.is_in_process) && is_user_variable(variable.name)
}

/// Returns the `inline` and template variables for which no member's host code has a symbol.
fn without_host_symbols<'a>(variables: &[&ImageVariable<'a>], members: &[DeviceMember<'_, 'a>]) -> HashSet<&'a [u8]> {
    let from_headers = variables.iter().filter(|variable| copies::is_from_header(variable));
    let mut names: HashSet<&[u8]> = from_headers.map(|variable| variable.name).collect();
    for symbol in members.iter().flat_map(|member| &member.unit.host_symbols) {
        names.remove(symbol.name);
    }
    names
}

/// Returns the variables whose host symbols show that they are `const`, which an image may not show.
fn constants_among<'a>(variables: &[&ImageVariable<'a>], members: &[DeviceMember<'_, 'a>]) -> HashSet<&'a [u8]> {
    let names: HashSet<&[u8]> = variables.iter().map(|variable| variable.name).collect();
    let is_wanted = |symbol: &Symbol<'a>| symbol.is_defined() && !symbol.function && names.contains(symbol.name);
    let owners = members.par_iter().filter(|member| member.unit.host_symbols.iter().any(is_wanted));
    owners.flat_map_iter(|member| read::constants(member.unit.bytes)).filter(|name| names.contains(name)).collect()
}

/// Returns the variables whose device addresses the host can pass to a kernel with no call that shows it, as OpenMP's
/// `map` clause does. The device code then cannot tell whether they are written.
fn mappable_variables<'a>(link: &FinishedDeviceLink<'_, 'a>) -> HashSet<&'a [u8]> {
    let kind = link.variant.kind;
    if !host_access::is_implicit_in(kind) {
        return HashSet::default();
    }
    link.members.iter().flat_map(|member| member.unit.entries_of(kind)).map(|entry| entry.name).collect()
}
