//! Takes apart the names that compilers give to kernels, to show them to users and to match them between two builds.
//!
//! A unit is one compiled source file, and its ID is what clang calls the CUID. A `static` kernel in relocatable device
//! code gets a suffix with that ID. nvcc puts a prefix there instead: `__nv_static_`, the length of the unit's ID, and
//! that ID between underscores.
//!
//! An OpenMP target region is `__omp_offloading_DEVICE_FILE_FUNCTION_lLINE`, where `DEVICE` and `FILE` identify the
//! source file on the computer that compiled it.
//!
//! A build ID here is either of those identifiers, which can differ between two builds of the same source. It is
//! unrelated to ELF's build ID. A kernel's family is the template that it is an instance of.

use std::{ops::Range, sync::LazyLock};

use bstr::Finder;

pub(crate) const REGION_PREFIX: &str = "__omp_offloading_";
/// One of these markers stands between a `static` name and its unit's ID.
const UNIT_SUFFIXES: [&str; 4] = [".intern.", ".static.", "__intern__", "__static__"];
/// Every HIP unit defines a variable whose name is this and the unit's ID.
const UNIT_VARIABLE_PREFIX: &str = "__hip_cuid_";
/// A unit's ID is a hash of 64 bits in hexadecimal, without zeros in front. A shorter number is taken for the user's own.
const SHORTEST_UNIT_ID: usize = 8;

pub(crate) fn is_target_region(symbol: &[u8]) -> bool {
    str::from_utf8(symbol).ok().and_then(target_region).is_some()
}

/// The enclosing function and the line of an OpenMP target region.
pub(crate) fn target_region(symbol: &str) -> Option<(&str, u32)> {
    let (function, line_and_count) = symbol.strip_prefix(REGION_PREFIX)?.splitn(3, '_').nth(2)?.rsplit_once("_l")?;
    // Further regions on the same line are numbered.
    let (line, count) = line_and_count.split_once('_').unwrap_or((line_and_count, "0"));
    count.parse::<u32>().and(line.parse()).ok().map(|line| (function, line))
}

/// The symbol without what differs between two builds of the same source.
pub(crate) fn without_build_ids(symbol: &str) -> String {
    match target_region(symbol) {
        Some((function, line)) => format!("{function}_l{line}"),
        None => without_unit_id(symbol).to_owned(),
    }
}

/// The part of the symbol that differs between two builds: a target region's start up to its file's ID, or a unit's ID.
pub(crate) fn build_id(symbol: &str) -> Option<&str> {
    if let Some(rest) = symbol.strip_prefix(REGION_PREFIX) {
        return rest.match_indices('_').nth(1).map(|(end, _)| &symbol[..REGION_PREFIX.len() + end]);
    }
    let suffix = &symbol[without_unit_id(symbol).len()..];
    symbol.strip_prefix(UNIT_VARIABLE_PREFIX).or((!suffix.is_empty()).then_some(suffix))
}

/// The places of clang's unit IDs in the names that a text holds, in no particular order.
pub(crate) fn unit_ids(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    static MARKERS: LazyLock<Vec<Finder<'static>>> =
        LazyLock::new(|| UNIT_SUFFIXES.into_iter().chain([UNIT_VARIABLE_PREFIX]).map(Finder::new).collect());
    MARKERS.iter().flat_map(move |marker| {
        let id_after = move |from: usize| {
            let start = from + marker.find(&text[from..])? + marker.needle().len();
            Some(start..start + text[start..].iter().take_while(|byte| byte.is_ascii_hexdigit()).count())
        };
        std::iter::successors(id_after(0), move |id| id_after(id.end)).filter(|id| id.len() >= SHORTEST_UNIT_ID)
    })
}

pub(crate) fn without_unit_id(symbol: &str) -> &str {
    &symbol[..UNIT_SUFFIXES.iter().find_map(|suffix| symbol.rfind(suffix)).unwrap_or(symbol.len())]
}

/// A kernel or variable as its author knows it.
pub(crate) fn readable(symbol: &[u8]) -> String {
    let symbol = String::from_utf8_lossy(symbol);
    match target_region(&symbol) {
        Some((function, line)) => {
            format!("target region in {}, line {line}", crate::base::text::demangle(function.as_bytes()))
        }
        None => crate::base::text::demangle(without_nvcc_prefix(without_unit_id(&symbol)).as_bytes()),
    }
}

fn without_nvcc_prefix(symbol: &str) -> &str {
    let rest = || {
        let (length, rest) = symbol.strip_prefix("__nv_static_")?.split_once('_')?;
        rest.get(length.parse().ok()?..)?.strip_prefix('_')
    };
    rest().unwrap_or(symbol)
}

/// A readable name without the namespaces that differ between builds: CUB's and Thrust's, which spell out their version
/// and the list of GPUs, and nvcc's for what is private to a file.
pub(crate) fn without_build_namespaces(name: &str) -> String {
    let is_versioned = |word: &str| {
        let after = ["CUB_", "THRUST_", "_V_"].iter().find_map(|start| word.strip_prefix(start));
        after.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit())) || word.starts_with("_INTERNAL_")
    };
    let mut plain = String::with_capacity(name.len());
    for piece in name.split_inclusive("::") {
        let is_in_identifier = |c: char| c.is_alphanumeric() || c == '_';
        let before = piece.strip_suffix("::").map(|qualifier| qualifier.trim_end_matches(is_in_identifier));
        plain += before.filter(|before| is_versioned(&piece[before.len()..])).unwrap_or(piece);
    }
    plain
}

/// What the instances of a template share: the name without its return type, template arguments and parameters.
pub(crate) fn family(kernel: &super::Kernel) -> String {
    family_of(&kernel.symbol, &kernel.name)
}

/// Returns the [`family`] of the kernel with this symbol and readable name.
pub(crate) fn family_of(symbol: &str, readable: &str) -> String {
    if target_region(symbol).is_some() {
        return readable.rsplit_once(", line ").map_or(readable, |(function, _)| function).to_owned();
    }
    let outline = outline(&readable.replace("(anonymous namespace)", "{anonymous}"), 0).replace("<…>", "");
    let name = outline.trim_end_matches("(…)").trim_end_matches("()");
    without_build_namespaces(name.strip_prefix("void ").unwrap_or(name))
}

/// The name with `…` in the brackets that lie more than `depth` deep.
pub(crate) fn outline(name: &str, depth: usize) -> String {
    let mut short = String::new();
    let mut level = 0_usize;
    for c in name.chars() {
        level = level.saturating_sub(usize::from(matches!(c, '>' | ')')));
        if level <= depth {
            short.push(c);
        } else if !short.ends_with('…') {
            short.push('…');
        }
        level += usize::from(matches!(c, '<' | '('));
    }
    short
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_differs_between_builds_is_left_out() {
        assert_eq!(readable(b"__nv_static_25__8a1f03b2_4_k_cu_5c7e9d10__Z1kPi"), "k(int*)");
        let name = "void cub::CUB_200802_SM_900::Scan<thrust::THRUST_200802_SM_900_NS::plus<int>, CUB_9>(int (*)(int))";
        assert_eq!(without_build_namespaces(name), "void cub::Scan<thrust::plus<int>, CUB_9>(int (*)(int))");
        assert_eq!(family(&super::super::Kernel { name: name.to_owned(), ..Default::default() }), "cub::Scan");
        assert_eq!(outline("a<b<c>, d>(e<f>)", 1), "a<b<…>, d>(e<…>)");
    }

    #[test]
    fn generated_names_are_made_readable() {
        assert_eq!(readable(b"__omp_offloading_fe00_1a2b__Z8run_loopv_l12_1"), "target region in run_loop(), line 12");
        assert_eq!(readable(b"_ZL1kPi.intern.9f3c"), "k(int*)");
        assert_eq!(
            readable(b"__omp_offloading_fe00_1a2b_main_l4_kernel_environment"),
            "__omp_offloading_fe00_1a2b_main_l4_kernel_environment"
        );
    }
}
