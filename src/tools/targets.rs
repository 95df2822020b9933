//! Looks up GPUs in fatlink's table, to answer the question of which target a card has.
//!
//! A target is the processor that device code is compiled for, such as `sm_90` or `gfx942`.
//!
//! ```
//! let found = fatlink::targets::find("RTX 4090")?;
//! assert_eq!(found[0].target, "sm_89");
//! # Ok::<(), fatlink::Error>(())
//! ```

use crate::base::{
    Result,
    target::{
        Selector,
        alias::{self, GPUS, Gpu},
    },
};

/// A GPU's processor, and the names that people know it by.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Processor {
    /// The processor's target ID, such as `sm_90` or `gfx942`.
    pub target: &'static str,
    /// The name of the processor's family.
    pub family: &'static str,
    /// The products that have this processor.
    pub products: &'static [&'static str],
}

/// A name that the user's alias file gives to a list of other names.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UserAlias {
    /// The new name.
    pub name: &'static str,
    /// The names that the alias stands for.
    pub meaning: &'static [String],
}

/// Finds the processors for a product, family, target or glob, or for a part of a name. An empty query finds them all.
///
/// An unknown name is an error. A well-formed target that the table does not have finds nothing.
pub fn find(query: &str) -> Result<Vec<Processor>> {
    let folded_query = alias::fold(query);
    let name_contains_query = |gpu: &&Gpu| gpu.names().any(|name| alias::fold(name).contains(&folded_query));
    let family_starts_with_query = |gpu: &&Gpu| gpu.family.starts_with(&query.trim().to_lowercase());
    let gpus: Vec<&'static Gpu> = match Selector::parse(query) {
        Ok(Selector::Gpu(target) | Selector::Virtual(target) | Selector::Onward(target)) => GPUS
            .iter()
            .filter(|gpu| gpu.target.is_refined_by(&target) || (target.amd().is_some() && target.fits(&gpu.target)))
            .collect(),
        Ok(selector) => GPUS.iter().filter(|gpu| selector.matches(&gpu.target)).collect(),
        // `fold` brings a name into the form in which names are compared, and leaves nothing of an empty query or of a
        // vendor's name. A family's name starts with its vendor's.
        Err(_) if folded_query.is_empty() => GPUS.iter().filter(family_starts_with_query).collect(),
        Err(unknown_name) => {
            let partial_matches: Vec<&Gpu> = GPUS.iter().filter(name_contains_query).collect();
            if partial_matches.is_empty() {
                return Err(unknown_name);
            }
            partial_matches
        }
    };
    let describe =
        |gpu: &'static Gpu| Processor { target: gpu.target.arch(), family: gpu.family, products: &gpu.products };
    Ok(gpus.into_iter().map(describe).collect())
}

/// Gives the aliases in the user's alias file, which is read once in the life of the process.
pub fn user_aliases() -> Result<Vec<UserAlias>> {
    Ok(alias::user_aliases()?.iter().map(|alias| UserAlias { name: &alias.name, meaning: &alias.meaning }).collect())
}
