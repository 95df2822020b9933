//! The cache key of a device job: a hash of all that can change the job's result, and of nothing else.
//!
//! The key covers the job's inputs, arguments and environment, its tools with their shared libraries, and its
//! footprint, which is the other files that it reads. docs/contributing/cache-design.md lists the parts of a key.
//!
//! A *job* is a list of tool runs, its *steps*, such as the link for one GPU. A *query* is a job that only asks a tool
//! a question. An *entry* is one stored result, in the local cache (the `Store`) or on the remote cache's server. A
//! *launcher* is here a program that stands in a tool's place and starts it. The key cannot see what a launcher runs,
//! so the user must vouch for it with a text, its *identity*.

use std::{
    env,
    ffi::OsString,
    hash::Hash as Hashable,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use blake3::Hash;
use foldhash::{HashMap, HashSet};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{
    BypassReason, FieldHasher, Store,
    files::FileSnapshot,
    store::CacheFileKind,
    tool::{self, ToolFiles},
};
use crate::{
    base::sys::metadata,
    format::bitcode::Bitcode,
    jobs::job::{Arg, Footprint, Job},
};

/// The version of the key. Change it when the same key would come to mean another result, which retires all entries.
const KEY_FORMAT: &str = "4";

/// One of the things that a key is made from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ingredient {
    pub(crate) role: IngredientRole,
    /// The ingredient's name as the user knows it, such as a path or an option.
    pub(crate) name: String,
    /// The part of the ingredient that counts: an option's text, or else a digest. A variable's value is kept only as a
    /// digest, since it may be a secret.
    pub(crate) value: String,
}

/// What an ingredient is to its job. `File` is a path of the footprint, and `Variable` an environment variable.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum IngredientRole {
    Input,
    Option,
    Tool,
    File,
    Variable,
}

impl std::fmt::Display for IngredientRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["object", "option", "tool", "file", "variable"][*self as usize])
    }
}

/// The name of a job's entry in the cache, with what is needed to check later that the name still holds.
pub(crate) struct CacheKey {
    /// The hash itself, which is also the name of the entry's file.
    pub(super) name: Hash,
    pub(super) kind: CacheFileKind,
    /// The digest of each of the job's inputs.
    inputs: Vec<Hash>,
    /// The program of each step, and then the job's footprint.
    paths: Vec<Arc<Dependency>>,
    /// Whether the user has given an identity to the programs whose files do not tell what they do.
    has_identity: bool,
}

/// A program or file that a job uses, together with the shared libraries that it loads.
struct Dependency {
    digest: Hash,
    files: Vec<Arc<FileSnapshot>>,
    /// Whether the program is one of the known tools, and not a launcher for one. It is worked out on first use.
    is_known_tool: OnceLock<bool>,
}

/// Works out keys, looking at each path once in a link.
pub(crate) struct KeyBuilder {
    /// The identity that the user has given to scripts, launchers and plug-ins with `--fatlink-cache-script-id`.
    script_id: Option<OsString>,
    files: HashMap<PathBuf, Result<Arc<FileSnapshot>, BypassReason>>,
    dependencies: HashMap<PathBuf, Result<Arc<Dependency>, BypassReason>>,
}

/// Returns the address and length of a slice, which tell inputs apart without reading them. Jobs that share an input
/// borrow the same slice.
fn slice_identity(bytes: &[u8]) -> (usize, usize) {
    (bytes.as_ptr().addr(), bytes.len())
}

/// Applies `work` to all items in parallel, one at a time. They differ too much in cost to be handed out in batches.
fn parallel_map<T: Send, K: Eq + Hashable + Send, V: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> (K, V) + Send + Sync,
) -> HashMap<K, V> {
    items.into_par_iter().with_max_len(1).map(work).collect()
}

/// Returns the program of each step and then the job's footprint. A job whose footprint is unknown is not cached.
fn paths_of<'j>(job: &'j Job<'_>) -> Result<impl Iterator<Item = &'j PathBuf>, BypassReason> {
    match &job.footprint {
        Footprint::Known(paths) => Ok(job.steps.iter().map(|step| &step.program).chain(paths)),
        Footprint::Unknown(reason) => Err(reason.clone()),
    }
}

impl KeyBuilder {
    pub(crate) fn new(script_id: Option<OsString>) -> Self {
        Self { script_id, files: HashMap::default(), dependencies: HashMap::default() }
    }

    /// Returns the key of each job, or the reason why it cannot be cached.
    pub(crate) fn of(&mut self, jobs: &[&Job<'_>], store: &Store) -> Vec<Result<CacheKey, BypassReason>> {
        let hash_inputs = || {
            let cacheable = jobs.iter().filter(|job| paths_of(job).is_ok());
            let distinct: HashMap<_, _> =
                cacheable.flat_map(|job| &job.inputs).map(|input| (slice_identity(input.bytes), input.bytes)).collect();
            parallel_map(distinct.into_iter().collect(), |(identity, bytes)| (identity, blake3::hash(bytes)))
        };
        let ((), inputs) = rayon::join(|| self.look_at_paths(jobs, store), hash_inputs);
        let mut common = FieldHasher::default();
        common.field("format", KEY_FORMAT).field("system", env::consts::OS);
        if let Some(identity) = &self.script_id {
            common.text("identity", identity);
        }
        jobs.par_iter().map(|job| self.key(job, common.clone(), &inputs)).collect()
    }

    /// Takes snapshots of the programs and files of these jobs that this link has not looked at yet.
    fn look_at_paths(&mut self, jobs: &[&Job<'_>], store: &Store) {
        let paths = jobs.iter().filter_map(|job| paths_of(job).ok()).flatten();
        let new_paths: HashSet<_> = paths.filter(|path| !self.dependencies.contains_key(*path)).collect();
        let tools =
            parallel_map(new_paths.into_iter().collect(), |path| (path, ToolFiles::of(path, self.script_id.is_some())));

        let files = tools.values().flatten().flat_map(|tool| &tool.files);
        let new_files: HashSet<_> = files.filter(|file| !self.files.contains_key(*file)).collect();
        self.files.extend(parallel_map(new_files.into_iter().collect(), |file| {
            (file.clone(), FileSnapshot::of(file, store).map(Arc::new))
        }));

        for (path, tool) in tools {
            let dependency = tool.and_then(|tool| self.dependency(&tool));
            self.dependencies.insert(path.clone(), dependency.map(Arc::new));
        }
    }

    fn dependency(&self, tool: &ToolFiles) -> Result<Dependency, BypassReason> {
        let files: Vec<_> = tool.files.iter().map(|file| self.files[file].clone()).collect::<Result<_, _>>()?;
        let mut hasher = FieldHasher::default();
        for file in &files {
            hasher.field("file", file.digest.as_bytes());
        }
        Ok(Dependency { digest: hasher.finish(), files, is_known_tool: OnceLock::new() })
    }

    /// Makes one job's key. `hasher` already holds the fields that all jobs share.
    fn key(
        &self,
        job: &Job<'_>,
        mut hasher: FieldHasher,
        digests: &HashMap<(usize, usize), Hash>,
    ) -> Result<CacheKey, BypassReason> {
        let paths: Vec<_> = paths_of(job)?.map(|path| self.dependencies[path].clone()).collect::<Result<_, _>>()?;
        let inputs: Vec<_> = job.inputs.iter().map(|input| digests[&slice_identity(input.bytes)]).collect();
        for (input, digest) in job.inputs.iter().zip(&inputs) {
            hasher.field("input", &input.name).field("content", digest.as_bytes());
        }
        for step in &job.steps {
            hasher.field("step", []);
            for arg in &step.args {
                match arg {
                    Arg::Literal(literal) => hasher.text("word", literal),
                    // A path's spelling is left out, so that two checkouts share results. The footprint covers its
                    // content.
                    Arg::Path { prefix, .. } => hasher.text("path after", prefix),
                };
            }
        }
        if job.steps.iter().flat_map(|step| &step.args).any(names_this_machine) {
            hasher.field("machine", metadata::stamp_domain().unwrap_or_default());
        }
        for (name, value) in job.environment() {
            hasher.field("variable", name).text("value", value);
        }
        for output in &job.outputs {
            hasher.field("output", output);
        }
        for path in &paths {
            hasher.field("reads", path.digest.as_bytes());
        }
        if job.query {
            // The answer to a query names the places where the tool is and where it found things, so paths count too.
            for path in paths_of(job)?.map(PathBuf::as_path).chain(argument_paths(job)) {
                hasher.text("place", path);
            }
            for step in &job.steps {
                hasher.text("installation", step.program.canonicalize().unwrap_or_default());
            }
        }
        let kind = if job.query { CacheFileKind::Query } else { CacheFileKind::Job };
        Ok(CacheKey { name: hasher.finish(), kind, inputs, paths, has_identity: self.script_id.is_some() })
    }
}

/// Whether an argument such as `-mcpu=native` means something else on each machine that shares the cache.
fn names_this_machine(arg: &Arg) -> bool {
    matches!(arg, Arg::Literal(literal) if literal.as_encoded_bytes().ends_with(b"=native"))
}

pub(super) fn argument_paths<'j>(job: &'j Job<'_>) -> impl Iterator<Item = &'j Path> {
    job.steps.iter().flat_map(|step| &step.args).filter_map(|arg| match arg {
        Arg::Path { path, .. } => Some(path.as_path()),
        Arg::Literal(_) => None,
    })
}

impl CacheKey {
    /// Fails if the job's result may not be stored under this key, as when something that the key was made from has
    /// changed since.
    pub(super) fn check_storable(&self, job: &Job<'_>, store: &Store) -> Result<(), BypassReason> {
        if let Some(changed) = self.snapshots().find(|file| !file.still_holds(store)) {
            return Err(format!("{} changed during the link", changed.path.display()));
        }
        // The inputs are mappings of the user's files, so they can change too.
        if job.inputs.iter().zip(&self.inputs).any(|(input, digest)| blake3::hash(input.bytes) != *digest) {
            return Err("an input changed during the link".into());
        }
        // The next two checks take time, so they are made when storing and not for every key. That is enough, since a
        // result that is never stored cannot be found.
        self.check_tools(job)?;
        let includes_files = |bytes| Bitcode::parse(bytes).is_ok_and(|file| file.includes_files().unwrap_or(true));
        if let Some(input) = job.inputs.iter().find(|input| includes_files(input.bytes)) {
            let name = input.origin.as_ref().map_or_else(|| input.name.clone(), ToString::to_string);
            return Err(format!("the assembly in {name} includes a file"));
        }
        Ok(())
    }

    /// Declines to cache a job that runs a launcher or a plug-in, since the key cannot tell what either starts or
    /// reads. An identity from the user lifts the ban.
    fn check_tools(&self, job: &Job<'_>) -> Result<(), BypassReason> {
        if self.has_identity {
            return Ok(());
        }
        for (step, program) in job.steps.iter().zip(&self.paths) {
            let files = || program.files.iter().map(|file| file.path.as_path());
            if !step.is_system_utility && !*program.is_known_tool.get_or_init(|| tool::is_known_tool(files())) {
                return Err(tool::needs_identity(&step.program, "may be a launcher for another program"));
            }
            if let Some(plug_in) = step.plug_in() {
                return Err(tool::needs_identity(plug_in, "is a plug-in, which may read files of its own"));
            }
        }
        Ok(())
    }

    /// Lists what the key was made from, so that a later link can explain why its key differs.
    pub(crate) fn ingredients(&self, job: &Job<'_>) -> Vec<Ingredient> {
        let digest =
            |role, name: String, value: &Hash| Ingredient { role, name, value: value.to_hex()[..16].to_owned() };
        let inputs = job.inputs.iter().zip(&self.inputs);
        let mut ingredients: Vec<Ingredient> = inputs
            .filter_map(|(input, hash)| Some(digest(IngredientRole::Input, input.origin.as_ref()?.to_string(), hash)))
            .collect();
        // The names of the job's own inputs, and of the cubins made from them, are not the user's options.
        let input_stems: HashSet<&[u8]> =
            job.inputs.iter().map(|input| input.name.trim_end_matches(".cubin").as_bytes()).collect();
        for arg in job.steps.iter().flat_map(|step| &step.args) {
            let Arg::Literal(literal) = arg else { continue };
            let bytes = literal.as_encoded_bytes();
            if !input_stems.contains(bytes.strip_suffix(b".cubin").unwrap_or(bytes)) {
                let name = literal.to_string_lossy().into_owned();
                ingredients.push(Ingredient { role: IngredientRole::Option, value: name.clone(), name });
            }
        }
        for (index, (path, dependency)) in paths_of(job).into_iter().flatten().zip(&self.paths).enumerate() {
            let role = if index < job.steps.len() { IngredientRole::Tool } else { IngredientRole::File };
            ingredients.push(digest(role, path.display().to_string(), &dependency.digest));
        }
        for (name, value) in job.environment() {
            let value = FieldHasher::default().field("variable", &name).text("value", value).finish();
            ingredients.push(digest(IngredientRole::Variable, name, &value));
        }
        ingredients
    }

    /// Returns the regular files that the key was made from, with their sizes.
    pub(crate) fn files(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.snapshots().filter_map(|file| Some((file.path.as_path(), file.size?)))
    }

    /// Returns the snapshot of each path that the key was made from, once.
    fn snapshots(&self) -> impl Iterator<Item = &FileSnapshot> {
        let mut seen = HashSet::default();
        self.paths.iter().flat_map(|path| &path.files).map(Arc::as_ref).filter(move |file| seen.insert(&file.path))
    }
}

/// Shows enough of the key's name to find its entry in the cache folder.
impl std::fmt::Display for CacheKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name.to_hex()[..16])
    }
}
