//! What fatlink itself worked out in the last link of a program, so that the next can take over what is unchanged.
//!
//! The items are many and small, so all of one program's share a file. Its parts are a key, its value, the next key, and
//! so on.

use std::env;

use blake3::Hash;
use foldhash::HashMap;
use rayon::prelude::*;

use super::{FieldHasher, JobOutput, Store, files::FileSnapshot, store::CacheFileKind};
use crate::base::{Arena, Result};

/// The default remembers nothing.
#[derive(Clone, Default)]
pub(crate) struct Memo<'s>(Option<(&'s Store, FieldHasher)>);

impl<'s> Memo<'s> {
    /// Another build of fatlink may come to other results, so each has memos of its own.
    pub(crate) fn new(store: &'s Store) -> Self {
        let own = env::current_exe().ok().and_then(|path| FileSnapshot::of(&path, store).ok());
        Self(own.filter(|own| own.size.is_some()).map(|own| {
            let mut name = FieldHasher::default();
            name.field("version", env!("CARGO_PKG_VERSION")).field("program", own.digest.as_bytes());
            (store, name)
        }))
    }

    /// Narrows down which file is meant. A poor choice costs time, but never gives a wrong value.
    pub(crate) fn about(mut self, subject: impl AsRef<[u8]>) -> Self {
        if let Some((_, name)) = &mut self.0 {
            name.field("subject", subject);
        }
        self
    }

    /// The value of each item. `key` must cover all that `make` depends on.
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
        if let Some((store, name)) = file.filter(|_| keys.iter().any(|key| !known.contains_key(key.as_slice()))) {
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
        let (memo, arena) = (Memo::new(&store), Arena::default());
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
