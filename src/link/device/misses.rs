//! Says for `--explain` why a device link missed the cache, by comparing it with the last link of the same output.
//!
//! A *device link* links the device code for one GPU, and its *plan* holds its command and inputs. It runs as *jobs*,
//! which are runs of tools whose results are cached under a *key*. With `--incremental` the code is compiled in
//! separately cached *parts*, which a last job, the *join*, links together.
//!
//! Each link leaves a *record* in the cache, which describes it for the next link. The record lists the *ingredients*
//! of the jobs' keys, such as tools, options and inputs. It also has the IDs that compilers put into symbol names,
//! since those most often change an object whose source is the same.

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
    backend::DeviceInput,
    base::{Arena, text},
    format::{host::nvcc::REGISTER_MODULE, payload::names},
    jobs::{
        cache::{Ingredient, IngredientRole},
        exec::{JobResult, ResultSource, Runner},
        job::Job,
    },
    link::{Log, members::DeviceMember, plan::DeviceLinkPlan},
};

/// The advice for an object whose compilation-unit ID has changed.
const CUID_CURE: &str = "clang derives the compilation-unit ID (CUID) from the source's path and the options; link with \
                         --incremental, or give each source a fixed -cuid=NAME of its own";
/// The advice for an object whose OpenMP kernels have a new file ID in their names.
const FILE_ID_CURE: &str = "OpenMP names its kernels after the source's inode, which a checkout or a save by renaming \
                            changes; compile with -foffload-lto and link with --incremental, or reuse the object";
/// The advice for an object from nvcc whose module ID has changed.
const MODULE_ID_CURE: &str = "nvcc derives a module's ID from the source's absolute path and its first external name, \
                              or from its own process ID where it finds no such name, as in any file that includes \
                              Kokkos; compile with -Xcudafe --orig_src_path_name=RELATIVE/PATH, and with a \
                              -frandom-seed=NUMBER of each file's own";
/// The explanation for a miss of the join when no ingredient has changed, but some ID has.
const ONLY_IDS: &str =
    "only the IDs in its symbols' names are new, as in another checkout, and the join gives it those";

/// What the jobs of one plan were made from, and whether they were in the cache.
#[derive(Default)]
pub(super) struct JobHistory {
    ingredients: BTreeSet<Ingredient>,
    /// Whether some job that can be cached had to be run.
    missed: bool,
    /// Whether the image was joined from parts. Parts are compiled without clang's IDs, so a new ID explains only a
    /// miss of the join.
    is_joined: bool,
}

impl JobHistory {
    /// Records a job. `with_inputs` is false if the job's inputs are results of earlier jobs, which mean nothing to the
    /// user.
    pub(super) fn add(&mut self, result: &JobResult<'_>, job: &Job<'_>, with_inputs: bool) {
        let Some(key) = &result.key else { return };
        let is_recorded = |ingredient: &Ingredient| with_inputs || ingredient.role != IngredientRole::Input;
        self.ingredients.extend(key.ingredients(job).into_iter().filter(is_recorded));
        self.missed |= result.source == ResultSource::Run;
    }

    /// Records the job that has linked the parts together.
    pub(super) fn add_join(&mut self, result: &JobResult<'_>, job: &Job<'_>) {
        self.add(result, job, false);
        self.is_joined = true;
    }
}

/// What one link leaves in the cache, as JSON.
#[derive(Default, Serialize, Deserialize)]
struct LinkRecord {
    /// The link's working folder.
    folder: PathBuf,
    targets: BTreeMap<String, TargetRecord>,
}

/// What the device link for one target was made from.
#[derive(Serialize, Deserialize)]
struct TargetRecord {
    ingredients: BTreeSet<Ingredient>,
    /// For each object, the IDs in its symbols' names.
    ids: BTreeMap<String, BTreeSet<String>>,
    /// For each object, a hash of its device code. The input that a job gets may differ although this is the same,
    /// since options decide how the code is edited.
    #[serde(default)]
    code: BTreeMap<String, u64>,
    #[serde(default)]
    is_joined: bool,
    /// Whether the link had `--incremental`. The target may have been linked whole all the same.
    #[serde(default)]
    is_incremental: bool,
}

/// Replaces the record of `output`, and says why each plan that missed the cache did so.
pub(super) fn explain(
    output: &Path,
    plans: &[DeviceLinkPlan<'_, '_>],
    jobs: Vec<JobHistory>,
    is_incremental: bool,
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
            is_incremental,
        };
        record.targets.insert(name(plan), target);
        if jobs.missed {
            missed.push(plan);
        }
    }
    if record.targets.is_empty() {
        return;
    }
    let Ok(bytes) = serde_json::to_vec(&record) else { return };
    // The record is also stored under the bare file name, which the output has in another checkout too.
    let names = [path::absolute(output).unwrap_or_default(), output.file_name().unwrap_or_default().into()];
    let last = runner.replace_record(&names, &bytes, arena);
    if !log.explains || missed.is_empty() {
        return;
    }
    let last: LinkRecord = last.and_then(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default();
    for plan in missed {
        let reasons = match last.targets.get(&name(plan)) {
            Some(before) => {
                changes(before, &record.targets[&name(plan)], plan, &checkout_folder(&record.folder, &last.folder))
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

/// Returns a hash of the device code that the link takes from each object, by the object's name.
fn code_hashes(plan: &DeviceLinkPlan<'_, '_>) -> BTreeMap<String, u64> {
    let mut hashes = BTreeMap::new();
    for member in &plan.members.linked {
        let hash: &mut u64 = hashes.entry(member.unit.origin.to_string()).or_default();
        *hash = FixedState::default().hash_one((*hash, member.code.image.bytes));
    }
    hashes
}

/// The compiler's IDs in the names that one input of the link defines: compilation-unit IDs, OpenMP's file IDs and
/// nvcc's module IDs.
fn ids_of(member: &DeviceMember<'_, '_>) -> BTreeSet<String> {
    let defined = member.symbols.iter().filter(|symbol| symbol.is_defined());
    let modules = member.unit.nvcc_modules().filter_map(|name| name.to_str().ok());
    defined.filter_map(|symbol| names::build_id(symbol.name.to_str().ok()?)).chain(modules).map(str::to_owned).collect()
}

/// The outermost folder that holds this link and not the last one, which is likely the top of its checkout.
fn checkout_folder(now: &Path, before: &Path) -> Option<PathBuf> {
    now.ancestors().filter(|folder| !before.starts_with(folder)).last().map(Path::to_owned)
}

impl TargetRecord {
    /// The role and name of each ingredient that `other` lacks. Keys hold contents, so a file that has only moved does
    /// not count.
    fn ingredients_not_in(&self, other: &Self) -> BTreeSet<(IngredientRole, &str)> {
        let known: HashSet<_> =
            other.ingredients.iter().map(|ingredient| (ingredient.role, &ingredient.value)).collect();
        self.ingredients
            .iter()
            .filter(|ingredient| !known.contains(&(ingredient.role, &ingredient.value)))
            .map(|ingredient| (ingredient.role, &*ingredient.name))
            .collect()
    }

    fn has_ingredient(&self, role: IngredientRole, name: &str) -> bool {
        self.ingredients.iter().any(|ingredient| ingredient.role == role && ingredient.name == name)
    }

    fn all_ids(&self) -> BTreeSet<&String> {
        self.ids.values().flatten().collect()
    }
}

/// Describes each difference between two links of a target, with the cure where one is known. `checkout` is the top
/// folder of this link's checkout, if the last link was in another.
fn changes(
    before: &TargetRecord,
    now: &TargetRecord,
    plan: &DeviceLinkPlan<'_, '_>,
    checkout: &Option<PathBuf>,
) -> Vec<String> {
    let mut lines = Vec::new();
    let has_other_jobs = before.is_joined != now.is_joined;
    if has_other_jobs {
        lines.push(cause_of_other_jobs(before, now).to_owned());
    }
    let different = &now.ingredients_not_in(before) | &before.ingredients_not_in(now);
    let has_other_options = different.iter().any(|(role, _)| *role == IngredientRole::Option);
    let has_same_code = |name: &str| now.code.get(name).is_some_and(|hash| before.code.get(name) == Some(hash));
    for (role, name) in different {
        let is_input = role == IngredientRole::Input;
        // The object is the same, and only the new options have made another input of it.
        if is_input && has_other_options && has_same_code(name) {
            continue;
        }
        let change = match (before.has_ingredient(role, name), now.has_ingredient(role, name)) {
            (true, true) => "has changed",
            // fatlink itself chooses other tools and options for parts than for a whole link.
            _ if has_other_jobs && matches!(role, IngredientRole::Option | IngredientRole::Tool) => continue,
            (true, false) => "is gone",
            (false, _) => "is new",
        };
        lines.push(format!("the {role} {name} {change}"));
        if is_input
            && let Some(folder) = checkout
            && let Some(input) = plan.inputs.iter().find(|input| input.origin.to_string() == name)
            && mentions(input, folder)
        {
            let folder = folder.display();
            lines.push(format!(
                "{name} holds the path {folder}, as debug data does; compile with -ffile-prefix-map={folder}=."
            ));
        }
        if !now.is_joined
            && let Some(id) = replaced_id(before, now, name)
        {
            lines.push(format!("{name} has a new ID: {}", cure_for_new_id(id)));
        }
    }
    if lines.is_empty() && now.is_joined && now.all_ids() != before.all_ids() {
        lines.push(ONLY_IDS.to_owned());
    } else if lines.is_empty() {
        lines.push("nothing has changed but perhaps the order; the result may have been evicted".to_owned());
    }
    lines
}

/// Says why one of two links of a target was made in parts, and the other whole.
fn cause_of_other_jobs(before: &TargetRecord, now: &TargetRecord) -> &'static str {
    match (before.is_incremental, now.is_incremental) {
        (false, true) => "the option --incremental is new",
        (true, false) => "the option --incremental is gone",
        _ if now.is_joined => "it is now linked in parts, and was linked whole before",
        _ => "it is now linked whole, and was linked in parts before",
    }
}

/// An ID that an object has gained while it lost another. An ID that was only added is new code, and needs no cure.
fn replaced_id<'r>(before: &'r TargetRecord, now: &'r TargetRecord, object: &str) -> Option<&'r String> {
    let old = before.ids.get(object)?;
    let new = now.ids.get(object)?;
    if old.is_subset(new) { None } else { new.difference(old).next() }
}

fn cure_for_new_id(id: &str) -> &'static str {
    if id.starts_with(names::REGION_PREFIX) {
        FILE_ID_CURE
    } else if id.as_bytes().starts_with(REGISTER_MODULE) {
        MODULE_ID_CURE
    } else {
        CUID_CURE
    }
}

/// Whether the input's bytes contain the folder's path.
fn mentions(input: &DeviceInput<'_, '_>, folder: &Path) -> bool {
    input.bytes.contains_str(folder.as_os_str().as_encoded_bytes())
}
