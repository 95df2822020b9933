//! What has changed since the last link of an output, for `--explain`.
//!
//! Each link leaves a record in the cache of what its keys were made from, and of the things that most often change an
//! object although its source is the same.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    hash::BuildHasher,
    path::{self, Path, PathBuf},
};

use bstr::ByteSlice;
use foldhash::{HashSet, fast::FixedState};
use serde::{Deserialize, Serialize};

use crate::{
    backend::Input,
    base::{Arena, text},
    format::{host::nvcc::REGISTER_MODULE, payload::names},
    jobs::{
        cache::{Ingredient, IngredientRole},
        exec::{JobResult, ResultSource, Runner},
        job::Job,
    },
    link::{Log, members::DeviceMember, plan::DeviceLinkPlan},
};

const CUID_CURE: &str = "clang derives the compilation-unit ID (CUID) from the source's path and the options; link with \
                         --incremental, or give each source a fixed -cuid=NAME of its own";
const FILE_ID_CURE: &str = "OpenMP names its kernels after the source's inode, which a checkout or a save by renaming \
                            changes; compile with -foffload-lto and link with --incremental, or reuse the object";
const MODULE_ID_CURE: &str = "nvcc derives a module's ID from the source's absolute path and its first external name, \
                              or from its own process ID where it finds no such name, as in any file that includes \
                              Kokkos; compile with -Xcudafe --orig_src_path_name=RELATIVE/PATH, and with a \
                              -frandom-seed=NUMBER of each file's own";
const ONLY_IDS: &str =
    "only the IDs in its symbols' names are new, as in another checkout, and the join gives it those";

/// The device jobs of one plan.
#[derive(Default)]
pub(super) struct JobHistory {
    ingredients: BTreeSet<Ingredient>,
    missed: bool,
    /// Whether parts were joined. Those are compiled without clang's IDs, which then explain no miss but the join's.
    is_joined: bool,
}

impl JobHistory {
    /// `with_inputs` is false where those are the results of earlier jobs.
    pub(super) fn add(&mut self, result: &JobResult<'_>, job: &Job<'_>, with_inputs: bool) {
        if let Some(key) = &result.key {
            self.ingredients
                .extend(key.ingredients(job).into_iter().filter(|it| with_inputs || it.role != IngredientRole::Input));
            self.missed |= result.source == ResultSource::Run;
        }
    }

    pub(super) fn add_join(&mut self, result: &JobResult<'_>, job: &Job<'_>) {
        self.add(result, job, false);
        self.is_joined = true;
    }
}

#[derive(Default, Serialize, Deserialize)]
struct LinkRecord {
    folder: PathBuf,
    targets: BTreeMap<String, TargetRecord>,
}

#[derive(Serialize, Deserialize)]
struct TargetRecord {
    ingredients: BTreeSet<Ingredient>,
    /// For each object, the IDs in its symbols' names.
    ids: BTreeMap<String, BTreeSet<String>>,
    /// For each object, a hash of its device code. What a job is given of it also depends on the options.
    #[serde(default)]
    code: BTreeMap<String, u64>,
    #[serde(default)]
    is_joined: bool,
}

/// Replaces the record of `output`, and says why each plan that missed the cache did so.
pub(super) fn explain(
    output: &Path,
    plans: &[DeviceLinkPlan<'_, '_>],
    jobs: Vec<JobHistory>,
    runner: &Runner<'_>,
    arena: &Arena,
    log: Log<'_>,
) {
    let name = |plan: &DeviceLinkPlan<'_, '_>| format!("{} ({})", plan.recipe.variant, plan.recipe.variant.kind);
    let mut record = LinkRecord { folder: env::current_dir().unwrap_or_default(), targets: BTreeMap::new() };
    let mut missed = Vec::new();
    for (plan, jobs) in plans.iter().zip(jobs).filter(|(_, jobs)| !jobs.ingredients.is_empty()) {
        let ids = plan.members.linked.iter().map(|member| (member.unit.origin.to_string(), ids_of(member)));
        let target = TargetRecord {
            ingredients: jobs.ingredients,
            ids: ids.collect(),
            code: code_hashes(plan),
            is_joined: jobs.is_joined,
        };
        record.targets.insert(name(plan), target);
        missed.extend(jobs.missed.then_some(plan));
    }
    // Another checkout has the output under the same name.
    let names = [path::absolute(output).unwrap_or_default(), output.file_name().unwrap_or_default().into()];
    let Some(bytes) = serde_json::to_vec(&record).ok().filter(|_| !record.targets.is_empty()) else { return };
    let last = runner.replace_record(&names, &bytes, arena).filter(|_| log.explains && !missed.is_empty());
    let last: LinkRecord = last.and_then(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default();
    for plan in missed.into_iter().filter(|_| log.explains) {
        let reasons = match last.targets.get(&name(plan)) {
            Some(before) => {
                changes(before, &record.targets[&name(plan)], plan, &own_folder(&record.folder, &last.folder))
            }
            None => vec!["the cache knows of no earlier link of this output for it".to_owned()],
        };
        for reason in reasons {
            log.explain(|| {
                text::printable(&format!("{} missed the cache: {reason}", plan.recipe.variant)).into_owned()
            });
        }
    }
}

fn code_hashes(plan: &DeviceLinkPlan<'_, '_>) -> BTreeMap<String, u64> {
    let mut hashes = BTreeMap::new();
    for member in &plan.members.linked {
        let hash: &mut u64 = hashes.entry(member.unit.origin.to_string()).or_default();
        *hash = FixedState::default().hash_one((*hash, member.code.image.bytes));
    }
    hashes
}

fn ids_of(member: &DeviceMember<'_, '_>) -> BTreeSet<String> {
    let defined = member.symbols.iter().filter(|symbol| symbol.is_defined());
    let modules = member.unit.nvcc_modules().filter_map(|name| name.to_str().ok());
    defined.filter_map(|symbol| names::build_id(symbol.name.to_str().ok()?)).chain(modules).map(str::to_owned).collect()
}

/// The outermost folder that holds this link and not the last one, which is likely the top of its checkout.
fn own_folder(now: &Path, before: &Path) -> Option<PathBuf> {
    now.ancestors().filter(|folder| !before.starts_with(folder)).last().map(Path::to_owned)
}

fn changes(
    before: &TargetRecord,
    now: &TargetRecord,
    plan: &DeviceLinkPlan<'_, '_>,
    checkout: &Option<PathBuf>,
) -> Vec<String> {
    // Keys hold contents, so a file that has only moved is no change.
    fn lacking<'t>(one: &'t TargetRecord, other: &TargetRecord) -> BTreeSet<(IngredientRole, &'t str)> {
        let known: HashSet<_> = other.ingredients.iter().map(|it| (it.role, &it.value)).collect();
        one.ingredients
            .iter()
            .filter(|it| !known.contains(&(it.role, &it.value)))
            .map(|it| (it.role, &*it.name))
            .collect()
    }
    let has =
        |target: &TargetRecord, role, name| target.ingredients.iter().any(|it| it.role == role && it.name == name);
    let mut lines = Vec::new();
    let different = &lacking(now, before) | &lacking(before, now);
    let has_other_options = different.iter().any(|(role, _)| *role == IngredientRole::Option);
    let has_same_code = |name: &str| now.code.get(name).is_some_and(|hash| before.code.get(name) == Some(hash));
    for (role, name) in different {
        if role == IngredientRole::Input && has_other_options && has_same_code(name) {
            continue;
        }
        let what = match (has(before, role, name), has(now, role, name)) {
            (true, true) => "has changed",
            (true, false) => "is gone",
            (false, _) => "is new",
        };
        lines.push(format!("the {role} {name} {what}"));
        let input = plan.inputs.iter().find(|input| role == IngredientRole::Input && input.origin.to_string() == name);
        if let Some(folder) = checkout.as_ref().filter(|folder| input.is_some_and(|input| mentions(input, folder))) {
            let folder = folder.display();
            lines.push(format!(
                "{name} holds the path {folder}, as debug data does; compile with -ffile-prefix-map={folder}=."
            ));
        }
        if !now.is_joined
            && let (Some(old), Some(new)) = (before.ids.get(name), now.ids.get(name))
            && let Some(id) = new.difference(old).next().filter(|_| !old.is_subset(new))
        {
            let cure = match id {
                _ if id.starts_with(names::REGION_PREFIX) => FILE_ID_CURE,
                _ if id.as_bytes().starts_with(REGISTER_MODULE) => MODULE_ID_CURE,
                _ => CUID_CURE,
            };
            lines.push(format!("{name} has a new ID: {cure}"));
        }
    }
    let all_ids = |target: &TargetRecord| BTreeSet::from_iter(target.ids.values().flatten().cloned());
    if lines.is_empty() && now.is_joined && all_ids(now) != all_ids(before) {
        lines.push(ONLY_IDS.to_owned());
    } else if lines.is_empty() {
        lines.push("nothing has changed but perhaps the order; the result may have been evicted".to_owned());
    }
    lines
}

fn mentions(input: &Input<'_, '_>, folder: &Path) -> bool {
    input.bytes.contains_str(folder.as_os_str().as_encoded_bytes())
}
