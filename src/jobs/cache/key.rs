//! The name of a job's result: a hash of all that can change it, and of nothing else.
//! docs/contributing/cache-design.md lists the parts.

use std::{
    env,
    ffi::OsString,
    hash::Hash as Hashable,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use blake3::Hash;
use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{
    BypassReason, FieldHasher, JobOutput, RemoteCache, Store,
    files::FileSnapshot,
    store::CacheFileKind,
    tool::{self, ToolFiles},
};
use crate::{
    base::{Arena, sys::metadata},
    format::bitcode::Bitcode,
    jobs::job::{Arg, Footprint, Job},
};

/// Change it when the same key would come to mean another result. That retires all entries.
const KEY_FORMAT: &str = "4";

/// One of the things that a key is made from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ingredient {
    pub(crate) role: IngredientRole,
    /// As the user knows it.
    pub(crate) name: String,
    /// What counts of it. For a variable that is a digest, since its value may be a secret.
    pub(crate) value: String,
}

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

/// The result of a job and the time that it took. An entry holds the time as its last output, in microseconds.
pub(crate) struct FinishedJob<'a> {
    pub(crate) output: JobOutput<'a>,
    pub(crate) duration: Duration,
}

pub(crate) struct CacheKey {
    pub(super) name: Hash,
    pub(super) kind: CacheFileKind,
    inputs: Vec<Hash>,
    /// The program of each step, and then the job's footprint.
    paths: Vec<Arc<Dependency>>,
    /// Whether the user has given an identity to the programs whose files do not tell what they do.
    has_identity: bool,
}

/// One path of a job, with all that it brings along.
struct Dependency {
    digest: Hash,
    files: Vec<Arc<FileSnapshot>>,
    is_known_tool: OnceLock<bool>,
}

/// Works out keys, looking at each path once in a link.
pub(crate) struct KeyBuilder {
    script_id: Option<OsString>,
    files: HashMap<PathBuf, Result<Arc<FileSnapshot>, BypassReason>>,
    dependencies: HashMap<PathBuf, Result<Arc<Dependency>, BypassReason>>,
}

/// Tells slices apart without reading them. Jobs borrow a shared input from one place.
fn place(bytes: &[u8]) -> (usize, usize) {
    (bytes.as_ptr().addr(), bytes.len())
}

/// Applies `work` to all items in parallel. They differ too much in cost to be handed out in batches.
fn each<T: Send, K: Eq + Hashable + Send, V: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> (K, V) + Send + Sync,
) -> HashMap<K, V> {
    items.into_par_iter().with_max_len(1).map(work).collect()
}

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

    pub(crate) fn of(&mut self, jobs: &[&Job<'_>], store: &Store) -> Vec<Result<CacheKey, BypassReason>> {
        let hash_inputs = || {
            let cacheable = jobs.iter().filter(|job| paths_of(job).is_ok());
            let distinct: HashMap<_, _> =
                cacheable.flat_map(|job| &job.inputs).map(|input| (place(input.bytes), input.bytes)).collect();
            each(distinct.into_iter().collect(), |(place, bytes)| (place, blake3::hash(bytes)))
        };
        let ((), inputs) = rayon::join(|| self.look_at_paths(jobs, store), hash_inputs);
        let mut common = FieldHasher::default();
        common.field("format", KEY_FORMAT).field("system", env::consts::OS);
        if let Some(identity) = &self.script_id {
            common.text("identity", identity);
        }
        jobs.par_iter().map(|job| self.key(job, common.clone(), &inputs)).collect()
    }

    fn look_at_paths(&mut self, jobs: &[&Job<'_>], store: &Store) {
        let paths = jobs.iter().filter_map(|job| paths_of(job).ok()).flatten();
        let new: HashSet<_> = paths.filter(|path| !self.dependencies.contains_key(*path)).collect();
        let tools = each(new.into_iter().collect(), |path| (path, ToolFiles::of(path, self.script_id.is_some())));

        let files = tools.values().flatten().flat_map(|tool| &tool.files);
        let new: HashSet<_> = files.filter(|file| !self.files.contains_key(*file)).collect();
        self.files.extend(each(new.into_iter().collect(), |file| {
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

    fn key(
        &self,
        job: &Job<'_>,
        mut hasher: FieldHasher,
        digests: &HashMap<(usize, usize), Hash>,
    ) -> Result<CacheKey, BypassReason> {
        let paths: Vec<_> = paths_of(job)?.map(|path| self.dependencies[path].clone()).collect::<Result<_, _>>()?;
        let inputs: Vec<_> = job.inputs.iter().map(|input| digests[&place(input.bytes)]).collect();
        for (input, digest) in job.inputs.iter().zip(&inputs) {
            hasher.field("input", &input.name).field("content", digest.as_bytes());
        }
        for step in &job.steps {
            hasher.field("step", []);
            for arg in &step.args {
                match arg {
                    Arg::Word(word) => hasher.text("word", word),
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
            // An answer names the places where the tool is and where it found things.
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
    matches!(arg, Arg::Word(word) if word.as_encoded_bytes().ends_with(b"=native"))
}

fn argument_paths<'j>(job: &'j Job<'_>) -> impl Iterator<Item = &'j Path> {
    job.steps.iter().flat_map(|step| &step.args).filter_map(|arg| match arg {
        Arg::Path { path, .. } => Some(path.as_path()),
        Arg::Word(_) => None,
    })
}

/// Each path among the job's arguments, longest first, and what stands for it in a stored log. A warning that is
/// replayed in another checkout then names that checkout's file.
fn placeholders<'j>(job: &'j Job<'_>) -> Vec<(&'j [u8], String)> {
    let paths = argument_paths(job).enumerate().filter(|(_, path)| path.parent().is_some());
    let mut pairs: Vec<_> =
        paths.map(|(index, path)| (path.as_os_str().as_encoded_bytes(), format!("\0{index}\0"))).collect();
    pairs.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
    pairs
}

impl CacheKey {
    /// Looks in the local cache. What is found there is also uploaded if the remote cache may lack it.
    pub(crate) fn look_up<'a>(
        &self,
        job: &Job<'_>,
        store: &Store,
        remote: Option<&RemoteCache>,
        arena: &'a Arena,
    ) -> Option<FinishedJob<'a>> {
        let entry = store.get(&self.name, self.kind, arena)?;
        if let Some(remote) = remote {
            remote.upload(self, &entry, store);
        }
        Self::unpack(job, entry)
    }

    /// Reads an entry that came from the remote cache, and keeps it in the local one.
    pub(crate) fn adopt<'a>(
        &self,
        job: &Job<'_>,
        store: &Store,
        remote: &RemoteCache,
        file: &'a [u8],
    ) -> Option<FinishedJob<'a>> {
        let entry = JobOutput::parse(&self.name, file)?;
        remote.set_known_to_server(self, store, true);
        let _ = store.put(&self.name, self.kind, &entry);
        Self::unpack(job, entry)
    }

    fn unpack<'a>(job: &Job<'_>, JobOutput { mut outputs, log }: JobOutput<'a>) -> Option<FinishedJob<'a>> {
        let duration = Duration::from_micros(u64::from_le_bytes(outputs.pop()?.try_into().ok()?));
        let log = placeholders(job).iter().fold(log, |log, (path, placeholder)| log.replace(placeholder, path));
        (outputs.len() == job.output_count()).then_some(FinishedJob { output: JobOutput { outputs, log }, duration })
    }

    /// Stores the result of the job, unless something that the key was made from has changed since.
    pub(crate) fn insert(
        &self,
        job: &Job<'_>,
        FinishedJob { output, duration }: &FinishedJob<'_>,
        store: &Store,
        remote: Option<&RemoteCache>,
    ) -> Result<(), BypassReason> {
        if let Some(changed) = self.observations().find(|file| !file.still_holds(store)) {
            return Err(format!("{} changed during the link", changed.path.display()));
        }
        // The inputs are mappings of the user's files.
        if job.inputs.iter().zip(&self.inputs).any(|(input, digest)| blake3::hash(input.bytes) != *digest) {
            return Err("an input changed during the link".into());
        }
        // These two looks take time, so they are done here and not for every key: what is never stored cannot be hit.
        self.check_tools(job)?;
        let includes_files = |bytes| Bitcode::parse(bytes).is_ok_and(|file| file.includes_files().unwrap_or(true));
        if let Some(input) = job.inputs.iter().find(|input| includes_files(input.bytes)) {
            let name = input.origin.as_ref().map_or_else(|| input.name.clone(), ToString::to_string);
            return Err(format!("the assembly in {name} includes a file"));
        }
        let log = placeholders(job)
            .iter()
            .fold(output.log.clone(), |log, (path, placeholder)| log.replace(path, placeholder));
        let microseconds = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX).to_le_bytes();
        let entry = JobOutput { outputs: [&output.outputs[..], &[&microseconds]].concat(), log };
        if let Some(remote) = remote {
            // The job would not have run if the server had a sound entry, whatever an old receipt says.
            remote.set_known_to_server(self, store, false);
            remote.upload(self, &entry, store);
        }
        store.put(&self.name, self.kind, &entry)
    }

    /// Declines a job that runs code of which the key cannot tell what it starts or reads.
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

    pub(crate) fn ingredients(&self, job: &Job<'_>) -> Vec<Ingredient> {
        let digest =
            |role, name: String, value: &Hash| Ingredient { role, name, value: value.to_hex()[..16].to_owned() };
        let inputs = job.inputs.iter().zip(&self.inputs);
        let mut all: Vec<Ingredient> = inputs
            .filter_map(|(input, hash)| Some(digest(IngredientRole::Input, input.origin.as_ref()?.to_string(), hash)))
            .collect();
        let own_names: HashSet<&[u8]> =
            job.inputs.iter().map(|input| input.name.trim_end_matches(".cubin").as_bytes()).collect();
        for arg in job.steps.iter().flat_map(|step| &step.args) {
            if let Arg::Word(word) = arg
                && !own_names
                    .contains(word.as_encoded_bytes().strip_suffix(b".cubin").unwrap_or(word.as_encoded_bytes()))
            {
                let name = word.to_string_lossy().into_owned();
                all.push(Ingredient { role: IngredientRole::Option, value: name.clone(), name });
            }
        }
        for (index, (path, dependency)) in paths_of(job).into_iter().flatten().zip(&self.paths).enumerate() {
            let role = if index < job.steps.len() { IngredientRole::Tool } else { IngredientRole::File };
            all.push(digest(role, path.display().to_string(), &dependency.digest));
        }
        for (name, value) in job.environment() {
            let value = FieldHasher::default().field("variable", &name).text("value", value).finish();
            all.push(digest(IngredientRole::Variable, name, &value));
        }
        all
    }

    /// The regular files that the key was made from, and their sizes.
    pub(crate) fn files(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.observations().filter_map(|file| Some((file.path.as_path(), file.size?)))
    }

    fn observations(&self) -> impl Iterator<Item = &FileSnapshot> {
        let mut seen = HashSet::default();
        self.paths.iter().flat_map(|path| &path.files).map(Arc::as_ref).filter(move |file| seen.insert(&file.path))
    }
}

/// Enough of the name to find the entry in the cache folder.
impl std::fmt::Display for CacheKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name.to_hex()[..16])
    }
}
