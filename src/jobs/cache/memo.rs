//! Memos: values that fatlink itself worked out in the last link of a program, kept in the cache so that the next link
//! can reuse those that are unchanged.
//!
//! The values are many and small, so all of one program's share a cache entry. The entry's outputs alternate between a
//! key and its value.
//!
//! A link uses this for the pieces of bitcode that it cuts a program into. An *entry* is one file of the cache, named
//! by a hash, and it holds a list of byte strings, its *outputs*.

use std::env;

use blake3::Hash;
use foldhash::HashMap;
use rayon::prelude::*;

use super::{FieldHasher, JobOutput, Store, files::FileSnapshot, store::CacheFileKind};
use crate::base::{Arena, Result};

/// A handle on one memo in the cache, with the fields that its name is hashed from. The default remembers nothing.
#[derive(Clone, Default)]
pub(crate) struct Memo<'s>(Option<(&'s Store, FieldHasher)>);

impl<'s> Memo<'s> {
    /// Opens the memos of this build of fatlink. Another build may come to other results, so each has its own.
    pub(crate) fn new(store: &'s Store) -> Self {
        let program = env::current_exe().ok().and_then(|path| FileSnapshot::of(&path, store).ok());
        let Some(program) = program.filter(|program| program.size.is_some()) else { return Self(None) };
        let mut name = FieldHasher::default();
        name.field("version", env!("CARGO_PKG_VERSION")).field("program", program.digest.as_bytes());
        Self(Some((store, name)))
    }

    /// Adds `subject` to the memo's name, so that different subjects have different entries. A poor choice costs time,
    /// but never gives a wrong value.
    pub(crate) fn about(mut self, subject: impl AsRef<[u8]>) -> Self {
        if let Some((_, name)) = &mut self.0 {
            name.field("subject", subject);
        }
        self
    }

    /// Returns the value of each item, and calls `make` only for those that the memo lacks. `key` must cover all that
    /// `make` depends on.
    pub(crate) fn values<'a, T: Sync>(
        &self,
        items: &[T],
        key: impl Fn(&T) -> Hash + Sync,
        make: impl Fn(&T) -> Result<Vec<u8>> + Sync,
        arena: &'a Arena,
    ) -> Result<Vec<&'a [u8]>> {
        let file = self.0.as_ref().map(|(store, name)| (store, name.finish()));
        let last = file.and_then(|(store, name)| store.get(&name, CacheFileKind::Memo, arena));
        let pairs = last.iter().flat_map(|last| last.outputs.chunks_exact(2));
        let known: HashMap<&[u8], &'a [u8]> = pairs.map(|pair| (pair[0], pair[1])).collect();

        let keys: Vec<Hash> = items.par_iter().map(&key).collect();
        let value = |(item, key): (&T, &Hash)| match known.get(key.as_slice()) {
            Some(&value) => Ok(value),
            None => make(item).map(|value| arena.keep(value)),
        };
        let values: Vec<&'a [u8]> = items.par_iter().zip(&keys).map(value).collect::<Result<_>>()?;
        if let Some((store, name)) = file
            && keys.iter().any(|key| !known.contains_key(key.as_slice()))
        {
            let outputs = keys.iter().zip(&values).flat_map(|(key, value)| [key.as_slice(), value]).collect();
            let _ = store.put(&name, CacheFileKind::Memo, &JobOutput { outputs, log: Vec::new() });
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::{super::CacheSettings, *};

    #[test]
    fn only_what_the_last_link_of_the_subject_lacked_is_made() {
        let folder = tempfile::tempdir().unwrap();
        let store =
            Store::create(&CacheSettings { dir: Some(folder.path().into()), ..CacheSettings::default() }).unwrap();
        let memo = Memo::new(&store);
        let arena = Arena::default();
        let made = |memo: Memo<'_>, items: &[u8]| {
            let made = Mutex::new(Vec::new());
            let make = |&item: &u8| {
                made.lock().unwrap().push(item);
                Ok(vec![item; 3])
            };
            let values = memo.values(items, |&item| blake3::hash(&[item]), make, &arena).unwrap();
            assert_eq!(values, Vec::from_iter(items.iter().map(|&item| [item; 3])));
            let mut made = made.into_inner().unwrap();
            made.sort_unstable();
            made
        };
        assert_eq!(made(memo.clone().about("a"), &[1, 2]), [1, 2]);
        assert_eq!(made(memo.clone().about("b"), &[1]), [1]);
        assert_eq!(made(memo.clone().about("a"), &[3, 2]), [3]);
        assert_eq!(made(memo.clone().about("a"), &[1, 2, 3]), [1]);
        assert_eq!(made(Memo::default().about("a"), &[1]), [1]);
    }
}
