//! Pruning the libraries and programs in a wheel.

use std::collections::BTreeMap;

use super::{
    Request,
    ledger::{self, Ledger},
    output::Output,
};
use crate::{
    base::{Arena, Origin, Result},
    format::{images::collection, wheel::Wheel},
};

pub(super) fn prune(request: &Request<'_>, origin: &Origin, bytes: &[u8], output: &mut Output) -> Result<Ledger> {
    let arena = Arena::default();
    let wheel = Wheel::parse(bytes)?;
    wheel.record()?;
    request.report_progress(origin, "unpacking");
    let mut ledger = Ledger::default();
    let mut replaced = BTreeMap::new();
    let mut errors = Vec::new();
    for (index, old) in wheel.inflate(|name, head| collection::is_candidate(name.as_ref(), head), &arena)? {
        let member = origin.with_member(wheel.members[index].name.as_bytes());
        let mut new = Output::member();
        match request.prune_packaged_file(&member, old, &mut new) {
            Ok(own) => ledger.add(own),
            Err(error) => errors.push(error),
        }
        replaced.extend(new.into_member(&arena)?.map(|new| (index, new)));
    }
    // With a member missing from the ledger, a verdict on the whole wheel might be false.
    if let Some(error) = ledger::all_in_one(errors) {
        return Err(error);
    }
    ledger.refuse_if_all_are_left_alone()?;
    ledger.judge_package(request)?;

    request.report_progress(origin, "packing");
    let new = if replaced.is_empty() { bytes } else { wheel.with_members(replaced, &arena)? };
    let is_worth_writing = new.len() < bytes.len() || (request.options.storage.is_some() && new != bytes);
    if is_worth_writing || !output.is_optional() {
        output.write(|out| out.write_all(new), &arena)?;
        output.prepare()?;
    }
    ledger.report.size_before = bytes.len() as u64;
    ledger.report.size_after = if is_worth_writing || !output.is_optional() { new.len() } else { bytes.len() } as u64;
    Ok(ledger)
}
