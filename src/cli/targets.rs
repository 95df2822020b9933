//! `fatlink targets`: which target is my card?

use super::output;
use crate::base::{
    Result,
    target::{
        Selector,
        alias::{self, GPUS, Gpu},
    },
    text,
};

/// List targets with their families and products, or look one up
#[derive(clap::Args)]
pub(super) struct Args {
    /// A product, family, target or glob, or part of a name: `RTX 4090`, `amd-cdna3`, `sm_8*`, `4090`
    query: Vec<String>,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let query = args.query.join(" ");
    let part = alias::fold(&query);
    let has_part = |gpu: &&Gpu| gpu.names().any(|name| alias::fold(name).contains(&part));
    let by_vendor = |gpu: &&Gpu| gpu.family.starts_with(&query.trim().to_lowercase());
    let found: Vec<&Gpu> = match Selector::parse(&query) {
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
    if found.is_empty() {
        return output::print(format_args!("No product is known for {}.\n", text::printable(&query)));
    }
    let row = |target: &str, family: &str, products: &str| {
        format!("{}\n", format!("{target:<8} {family:<17} {products}").trim_end())
    };
    let mut table = row("TARGET", "FAMILY", "PRODUCTS");
    table.extend(found.iter().map(|gpu| row(gpu.target.arch(), gpu.family, &gpu.products.join(", "))));
    for own in alias::user_aliases()?.iter().filter(|_| query.is_empty()) {
        table += &format!("{}\n", text::printable(&format!("{} = {}", own.name, own.meaning.join(", "))));
    }
    output::print(table)
}
