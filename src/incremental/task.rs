//! The jobs that an incremental link asks its caller to run, and their results.
//!
//! An incremental link compiles one target's bitcode in pieces that are cached apart. Each [`PartTask`] holds the
//! bitcode of one piece. The caller adds the tools and options, runs the job, and hands its output files back.

use foldhash::HashMap;

use super::title::Title;
use crate::backend::PartWork;

/// One job, before it has its tools and options.
#[derive(Clone)]
pub(crate) struct PartTask<'u, 'a> {
    /// Whether the job optimises, generates code, or does both.
    pub(crate) work: PartWork,
    /// How messages describe the job.
    pub(crate) title: Title<'u>,
    /// The job's bitcode. Each module comes with the index of the link's input that messages name it after.
    pub(crate) modules: Vec<(usize, &'a [u8])>,
    pub(super) key: TaskKey,
}

/// A hash of a task's work and bitcode. Within one link, tasks with equal keys have equal results.
pub(super) type TaskKey = blake3::Hash;

/// The outputs of every task so far. When a check changes how the program is divided, most tasks stay the same and are
/// not run again.
pub(super) type TaskResults<'a> = HashMap<TaskKey, Vec<&'a [u8]>>;

impl<'u, 'a> PartTask<'u, 'a> {
    pub(super) fn new(work: PartWork, title: Title<'u>, modules: Vec<(usize, &'a [u8])>) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&[work as u8]);
        for (_, bytes) in &modules {
            hasher.update(&bytes.len().to_le_bytes()).update(bytes);
        }
        Self { work, title, modules, key: hasher.finalize() }
    }
}
