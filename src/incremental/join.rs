//! Prepares the objects of an incremental link for the *join*: the last link, which makes one device image of them.
//!
//! The caller adds the objects of each *part*, which is the code that one job has compiled, and then calls
//! [`JoinInputs::finish`]. clang derives some symbol names from where a source file lies. Parts are compiled under
//! names without those *build IDs*, and get clang's *real* names back here.
//!
//! If the objects differ from what an ordinary (*whole*) link would make, the result is a [`Refusal`], and the caller
//! falls back to a whole link. [`Refusal::Fault`] marks a bug in fatlink.

use std::borrow::Cow;

use foldhash::HashSet;
use rayon::prelude::*;

use super::{Refusal, names, program::Program, title::Title};
use crate::{
    base::{Arena, Origin, Result},
    format::{
        bitcode::Linkage,
        host::{edit, read},
        part_object,
    },
};

/// All that the join links.
pub(crate) struct JoinInputs<'u, 'a> {
    /// Each object with the file that it goes by in messages.
    pub(crate) objects: Vec<(&'u Origin, &'a [u8])>,
    /// Bitcode for the join itself, each module with the index of its input: the strings that name OpenMP's regions.
    pub(crate) modules: Vec<(usize, &'a [u8])>,
    /// What each part holds, for `--explain`.
    pub(crate) parts: Vec<String>,
}

impl<'u, 'a> JoinInputs<'u, 'a> {
    /// Adds the objects of one part.
    pub(super) fn add(&mut self, title: &Title<'u>, objects: impl IntoIterator<Item = &'a [u8]>) {
        self.objects.extend(objects.into_iter().map(|object| (title.files[0], object)));
        self.parts.push(title.in_full());
    }

    /// Gives the symbols their real names back, and checks them.
    pub(super) fn finish(&mut self, program: &Program<'_, '_>, arena: &'a Arena) -> Result<(), Refusal> {
        self.objects.par_iter_mut().try_for_each(|(_, object)| -> Result<()> {
            *object = program.build_ids.restore(object, arena)?;
            Ok(())
        })?;

        self.check_symbols(program)
    }

    /// Checks that the objects have every kernel, and resolve names as the bitcode did.
    ///
    /// The compiler may add a call of `memcpy` or its like, for which a whole link keeps the program's own definition.
    fn check_symbols(&self, program: &Program<'_, '_>) -> Result<(), Refusal> {
        let mut defined = HashSet::default();
        let mut undefined = Vec::new();
        for (_, object) in &self.objects {
            for symbol in read::symbols(object)? {
                let definition = program.definition_of(symbol.name);
                let Some(id) = definition.filter(|&id| program.global(id).linkage != Linkage::AvailableExternally)
                else {
                    continue;
                };
                if !symbol.is_defined() {
                    undefined.push(id);
                } else if !defined.insert(id) {
                    return Err(Refusal::Expected(format!("the copies of {} did not stay private", program.name(id))));
                }
            }
        }
        let mut kernels = program.live().filter(|&id| program.is_kernel(id) && program.is_preserved(id));
        if let Some(lost) = kernels.find(|id| !defined.contains(id)) {
            return Err(Refusal::Fault(format!("no part has the kernel {}", program.name(lost))));
        }
        match undefined.into_iter().find(|id| !defined.contains(id)) {
            Some(id) => Err(Refusal::Expected(format!("the compiler added a use of {}", program.name(id)))),
            None => Ok(()),
        }
    }
}

/// Renames the private symbols in the objects of a job that LLVM has cut into partitions (`--lto-partitions`), and
/// drops the empty objects.
///
/// LLVM makes the job's private symbols hidden, so that the partitions can share them. Other jobs may have the same
/// names, so every hidden symbol gets a suffix from `identity`, a hash that tells the job from the others. The symbols
/// in `offered` keep their names, because other jobs or the host refer to them.
pub(super) fn with_private_names<'a>(
    objects: &[&'a [u8]],
    offered: &HashSet<Vec<u8>>,
    identity: &blake3::Hash,
    arena: &'a Arena,
) -> Result<Vec<&'a [u8]>> {
    let objects: Vec<&'a [u8]> = objects.iter().copied().filter(|object| !object.is_empty()).collect();
    let mut private = HashSet::default();
    for object in &objects {
        let hidden = part_object::defined_symbols(object)?.into_iter().filter(|symbol| symbol.is_hidden);
        private.extend(hidden.map(|symbol| symbol.name).filter(|&name| !offered.contains(name)));
    }
    if private.is_empty() {
        return Ok(objects);
    }
    let rename = |object| {
        let renamed = edit::rename_symbols(object, &|name| match private.contains(name) {
            true => Cow::Owned(names::with_suffix(name, identity)),
            false => Cow::Borrowed(name),
        })?;
        Ok(arena.keep(renamed.joined().into_owned()))
    };
    objects.into_iter().map(rename).collect()
}
