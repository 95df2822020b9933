//! A test of `HostSelection::corrected`: a right forecast of the objects that a linker loads is spoilt on purpose, and
//! the real linker's report must put it right again.
//!
//! A *forecast* or *selection* is fatlink's list of the objects that the linker will load, and the *report* is the
//! linker's own `--trace` output. `mod.rs` calls `uncorrected` for each random command line that it has linked.

use std::path::Path;

use fastrand::Rng;

use crate::{
    base::Origin,
    linkers::{
        inputs::{HostSelection, ReportContext},
        model::{Cause, ObjectId},
        report::LoadReport,
    },
};

/// How many wrong forecasts are tried for each command line.
const MISTAKES_PER_LINE: usize = 4;

/// A successful run of the linker on the command line as it was given.
struct PlainRun;

impl ReportContext for PlainRun {
    fn has_succeeded(&self) -> bool {
        true
    }

    fn is_added(&self, _: &Path) -> bool {
        false
    }

    fn is_withheld(&self, _: &Path) -> bool {
        false
    }

    fn is_byproduct_of_link(&self, _: &Origin, _: &[u8]) -> bool {
        false
    }

    fn affects_device_links(&self, _: &[u8]) -> bool {
        false
    }
}

/// Returns the first fault in the correction of forecasts. The `report` must confirm the `right` selection, and `judge`
/// must accept what the report makes of some spoilt copies of it.
pub(super) fn uncorrected<'a>(
    right: &HostSelection<'a>,
    report: &LoadReport<'a>,
    rng: &mut Rng,
    judge: impl Fn(&HostSelection<'a>) -> Option<String>,
) -> Option<String> {
    if let Some(correction) = right.corrected(report, &PlainRun).unwrap() {
        return Some(format!("the right forecast is rejected, since the linker {}", correction.difference));
    }
    (0..MISTAKES_PER_LINE).find_map(|_| {
        let wrong = spoilt(right, rng);
        let corrected = wrong.corrected(report, &PlainRun).unwrap().map_or(wrong, |correction| correction.selection);
        if let Some(again) = corrected.corrected(report, &PlainRun).unwrap() {
            return Some(format!("a corrected forecast is rejected, since the linker {}", again.difference));
        }
        judge(&corrected).map(|fault| format!("after a wrong forecast, {fault}"))
    })
}

/// Returns a copy of the selection in which one object is added or removed, or two are swapped.
fn spoilt<'a>(right: &HostSelection<'a>, rng: &mut Rng) -> HostSelection<'a> {
    let mut loaded: Vec<ObjectId> = right.loaded.iter().map(|object| object.id).collect();
    let [place, other_place] = [(); 2].map(|()| rng.usize(..loaded.len()));
    let random_object = rng.usize(..right.inputs.objects.len());
    match rng.u8(..3) {
        0 if !loaded.contains(&random_object) => loaded.insert(place, random_object),
        1 => _ = loaded.remove(place),
        _ => loaded.swap(place, other_place),
    }
    let loaded: Vec<_> = loaded.into_iter().map(|id| (id, Cause::Named)).collect();
    right.inputs.clone().select_exactly(&loaded).unwrap()
}
