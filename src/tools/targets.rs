//! The table of known GPUs: which target is my card?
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
    /// Its target ID, such as `sm_90` or `gfx942`.
    pub target: &'static str,
    /// The name of its family.
    pub family: &'static str,
    /// The products that have it.
    pub products: &'static [&'static str],
}

/// A name that the user's alias file gives to a list of other names.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UserAlias {
    /// The new name.
    pub name: &'static str,
    /// The names that it stands for.
    pub meaning: &'static [String],
}

/// Finds the processors for a product, family, target or glob, or for a part of a name. An empty query finds them all.
///
/// An unknown name is an error. A well-formed target that the table does not have finds nothing.
pub fn find(query: &str) -> Result<Vec<Processor>> {
    let part = alias::fold(query);
    let has_part = |gpu: &&Gpu| gpu.names().any(|name| alias::fold(name).contains(&part));
    let by_vendor = |gpu: &&Gpu| gpu.family.starts_with(&query.trim().to_lowercase());
    let found: Vec<&'static Gpu> = match Selector::parse(query) {
        Ok(Selector::Gpu(target) | Selector::Virtual(target) | Selector::Onward(target)) => GPUS
            .iter()
            .filter(|gpu| gpu.target.is_refined_by(&target) || (target.amd().is_some() && target.fits(&gpu.target)))
            .collect(),
        Ok(selector) => GPUS.iter().filter(|gpu| selector.matches(&gpu.target)).collect(),
        Err(_) if part.is_empty() => GPUS.iter().filter(by_vendor).collect(),
        Err(unknown) => Some(GPUS.iter().filter(has_part).collect::<Vec<&Gpu>>())
            .filter(|found| !found.is_empty())
            .ok_or(unknown)?,
    };
    let describe =
        |gpu: &'static Gpu| Processor { target: gpu.target.arch(), family: gpu.family, products: &gpu.products };
    Ok(found.into_iter().map(describe).collect())
}

/// Gives the aliases in the user's alias file, which is read once in the life of the process.
pub fn user_aliases() -> Result<Vec<UserAlias>> {
    Ok(alias::user_aliases()?.iter().map(|alias| UserAlias { name: &alias.name, meaning: &alias.meaning }).collect())
}
