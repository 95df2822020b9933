//! The command `fatlink targets`, which lists the known GPUs or looks up the target of a card.
//!
//! A *target* is the processor that code is compiled for (`sm_90`), a *family* is a generation of GPUs, and a *product*
//! is a card (H100). An *alias* is a name that the user's alias file gives to a list of these.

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
    let processors = targets::find(&query)?;
    if processors.is_empty() {
        return output::print(format_args!("No product is known for {}.\n", text::printable(&query)));
    }
    let row = |target: &str, family: &str, products: &str| {
        format!("{}\n", format!("{target:<8} {family:<17} {products}").trim_end())
    };
    let mut table = row("TARGET", "FAMILY", "PRODUCTS");
    table.extend(processors.iter().map(|gpu| row(gpu.target, gpu.family, &gpu.products.join(", "))));
    // The aliases are read for any query, so that a fault in their file is always reported.
    let aliases = targets::user_aliases()?;
    if query.is_empty() {
        for alias in &aliases {
            table += &format!("{}\n", text::printable(&format!("{} = {}", alias.name, alias.meaning.join(", "))));
        }
    }
    output::print(table)
}
