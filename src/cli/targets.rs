//! `fatlink targets`: which target is my card?

use super::output;
use crate::{
    base::{Result, text},
    tools::targets,
};

/// List targets with their families and products, or look one up
#[derive(clap::Args)]
pub(super) struct TargetsArguments {
    /// A product, family, target or glob, or part of a name: `RTX 4090`, `amd-cdna3`, `sm_8*`, `4090`
    query: Vec<String>,
}

pub(super) fn run(args: &TargetsArguments) -> Result<()> {
    let query = args.query.join(" ");
    let found = targets::find(&query)?;
    if found.is_empty() {
        return output::print(format_args!("No product is known for {}.\n", text::printable(&query)));
    }
    let row = |target: &str, family: &str, products: &str| {
        format!("{}\n", format!("{target:<8} {family:<17} {products}").trim_end())
    };
    let mut table = row("TARGET", "FAMILY", "PRODUCTS");
    table.extend(found.iter().map(|gpu| row(gpu.target, gpu.family, &gpu.products.join(", "))));
    for own in targets::user_aliases()?.iter().filter(|_| query.is_empty()) {
        table += &format!("{}\n", text::printable(&format!("{} = {}", own.name, own.meaning.join(", "))));
    }
    output::print(table)
}
