//! Parses what users write to pick targets: an ID such as `sm_90`, a triple, a product or family name, an alias or a
//! glob. The result is a `Selector`, which tells whether a target is meant.
//!
//! A *target* is a triple with a GPU's ID. A *product* is a marketing name, such as H100, and a *family* is a
//! generation, such as Hopper; the table `GPUS` lists both. An *alias* is a name that the user has defined for a list
//! of names. "The inputs" are the files whose device code is being selected from.

use std::cell::Cell;

use wildmatch::WildMatch;

use super::{
    Target, Vendor,
    alias::{self, Alias, GPUS},
    list, native,
};
use crate::base::{
    error::{Error, ErrorKind, Result},
    machine, text,
};

/// How deep aliases may name other aliases. The limit also ends an alias that names itself.
const MAX_ALIAS_DEPTH: usize = 8;
/// The most names that aliases may expand to in all, since each level of aliases multiplies them.
const MAX_NAMES: usize = 4096;
/// The most words that a product's name can have.
const MAX_WORDS: usize = 12;

/// A set of targets, as the user has named it.
#[derive(Clone, Debug)]
pub(crate) enum Selector {
    /// One processor, with any setting of the features and suffix that are not given.
    Gpu(Target),
    /// `compute_90` or `90-virtual`, which asks for that GPU's PTX alone.
    Virtual(Target),
    /// `9.0+PTX`, which asks for that GPU and all later ones. As a filter of images it matches only that GPU.
    Onward(Target),
    /// A triple, or only its first field.
    Triple(String),
    /// A pattern over target IDs, triples, products and families, with the user's aliases whose names it matches.
    Glob(WildMatch, Vec<Selector>),
    /// The processors of a family, of which the inputs need not have all.
    Family(Vec<Target>),
    /// Several names under one, such as a user's alias. The inputs need not have all of them.
    List(Vec<Selector>),
}

impl Selector {
    pub(crate) fn parse(name: &str) -> Result<Self> {
        Self::parse_with(name, &[])
    }

    /// Returns one selector for each name in these lists, whatever separates the names.
    pub(crate) fn parse_all(lists: &[String]) -> Result<Vec<Self>> {
        let mut selectors = Vec::new();
        for list in lists {
            let names = Self::names_in(list, &[])?;
            if names.is_empty() {
                return Err(Error::usage("the list of GPUs is empty").help("`fatlink targets` lists the names"));
            }
            for name in names {
                selectors.push(Self::parse(&name)?);
            }
        }
        Ok(selectors)
    }

    /// Splits a list into its names, of which some may be unknown.
    pub(crate) fn names_in(list: &str, aliases: &[Alias]) -> Result<Vec<String>> {
        let aliases = [alias::user_aliases()?, aliases].concat();
        Ok(AliasExpansion::new(&aliases).names_in(list))
    }

    /// Parses a name with further aliases. `aliases` override those in the user's file, and a later one overrides an
    /// earlier one.
    pub(crate) fn parse_with(name: &str, aliases: &[Alias]) -> Result<Self> {
        let aliases = [alias::user_aliases()?, aliases].concat();
        AliasExpansion::new(&aliases).list(name, 0)
    }

    /// Returns the GPU that the selector names, if it names a single processor.
    pub(crate) fn gpu(&self) -> Option<&Target> {
        if let Self::Gpu(gpu) | Self::Virtual(gpu) | Self::Onward(gpu) = self { Some(gpu) } else { None }
    }

    /// Whether any selector of a filter matches the target. An empty filter admits every target.
    pub(crate) fn admit(filter: &[Self], target: &Target) -> bool {
        filter.is_empty() || filter.iter().any(|selector| selector.matches(target))
    }

    /// Whether the name is a triple that clang offloads to, or the first field of one.
    pub(crate) fn is_triple(name: &str) -> bool {
        !name.contains(['/', '\\']) && machine::is_device_name(name.split('-').next().unwrap_or_default())
    }

    pub(crate) fn matches(&self, target: &Target) -> bool {
        match self {
            Self::Gpu(gpu) | Self::Virtual(gpu) | Self::Onward(gpu) => gpu.is_refined_by(target),
            Self::Triple(triple) => {
                let named = Target::new(triple, "");
                (named.same_triple(target) || target.triple().split('-').next() == Some(named.triple()))
                    && named.amd().is_none_or(|named_id| {
                        target.amd().is_some_and(|target_id| named_id.covers_processor(&target_id))
                    })
            }
            Self::Glob(glob, aliases) => {
                spellings(target).iter().any(|name| glob.matches(name))
                    || aliases.iter().any(|alias| alias.matches(target))
            }
            Self::Family(members) => members.iter().any(|member| member.is_refined_by(target)),
            Self::List(items) => items.iter().any(|item| item.matches(target)),
        }
    }
}

/// Looks names up, and counts how many the aliases have brought in.
struct AliasExpansion<'a> {
    aliases: &'a [Alias],
    /// How many names the aliases have expanded to so far.
    names: Cell<usize>,
}

impl<'a> AliasExpansion<'a> {
    fn new(aliases: &'a [Alias]) -> Self {
        Self { aliases, names: Cell::new(0) }
    }

    fn alias_named(&self, name: &str) -> Option<&'a Alias> {
        self.aliases.iter().rfind(|alias| alias::squeeze(&alias.name) == alias::squeeze(name))
    }

    fn names_in(&self, list: &str) -> Vec<String> {
        let names_in_item = |item: &str| self.split_at_blanks(item).unwrap_or_else(|| vec![item.to_owned()]);
        list::items(list).into_iter().flat_map(names_in_item).collect()
    }

    /// Splits an item into names. Blanks stand both between names and inside them, so each name is the longest run of
    /// words that is known. Returns `None` if some word is part of no name.
    fn split_at_blanks(&self, item: &str) -> Option<Vec<String>> {
        let is_pattern = |name: &str| name.contains(['*', '?']);
        let is_known = |name: &String| {
            let name = name.to_lowercase();
            if is_pattern(&name) {
                // A pattern with a blank in it, such as `RTX 40*`, is one name only if it matches something.
                let glob = Selector::Glob(WildMatch::new(&name), Vec::new());
                return !name.contains(' ') || GPUS.iter().any(|gpu| glob.matches(&gpu.target));
            }
            self.alias_named(&name).is_some() || ["all", "native"].contains(&&*name) || built_in(&name).is_some()
        };
        let words: Vec<&str> = item.split_whitespace().collect();
        let mut names = Vec::new();
        let mut rest = &words[..];
        while !rest.is_empty() {
            // A user's alias, such as `laptop`, starts a name of its own even where it could be part of a product's.
            let next_alias = (1..rest.len()).find(|&index| self.alias_named(rest[index]).is_some());
            let length = (1..=next_alias.unwrap_or(rest.len()).min(MAX_WORDS))
                .rfind(|&length| is_known(&rest[..length].join(" ")))?;
            names.push(rest[..length].join(" "));
            rest = &rest[length..];
        }
        Some(names)
    }

    /// Parses a list of names into one selector. `depth` counts the aliases that have led to the list.
    fn list(&self, list: &str, depth: usize) -> Result<Selector> {
        match &self.names_in(list)[..] {
            [] => Err(unknown(list, self.aliases)),
            [name] => self.name(name, depth),
            names => names.iter().map(|name| self.name(name, depth)).collect::<Result<_>>().map(Selector::List),
        }
    }

    /// Parses one name: an alias, `all`, `native`, a glob or a built-in name, tried in that order.
    fn name(&self, name: &str, depth: usize) -> Result<Selector> {
        if let Some(alias) = self.alias_named(name) {
            return self.alias(alias, depth);
        }
        let lower = name.to_lowercase();
        if lower == "all" {
            return Ok(Selector::Glob(WildMatch::new("*"), Vec::new()));
        }
        if lower == "native" {
            return native_gpus();
        }
        if lower.contains(['*', '?']) {
            let glob = WildMatch::new(&lower);
            let matched = self.aliases.iter().filter(|alias| depth == 0 && glob.matches(&alias.name.to_lowercase()));
            let meanings = matched.map(|alias| self.alias(alias, depth)).collect::<Result<_>>()?;
            return Ok(Selector::Glob(glob, meanings));
        }
        built_in(&lower).ok_or_else(|| unknown(name, self.aliases))
    }

    /// Parses the names that an alias stands for.
    fn alias(&self, alias: &Alias, depth: usize) -> Result<Selector> {
        let name = &alias.name;
        if depth == MAX_ALIAS_DEPTH {
            return Err(Error::usage(format!("the alias `{name}` is defined by itself")));
        }
        self.names.set(self.names.get() + alias.meaning.len());
        if self.names.get() > MAX_NAMES {
            return Err(Error::limit(format!("with `{name}`, aliases expand to more than {MAX_NAMES} names")));
        }
        alias.meaning.iter().map(|item| self.list(item, depth + 1)).collect::<Result<_>>().map(Selector::List)
    }
}

/// Parses a lower-case name that needs no alias: an ID, a compute capability, a triple, a family or a product.
fn built_in(name: &str) -> Option<Selector> {
    if let Some(first) = name.strip_suffix("+ptx") {
        if first.contains('+') {
            return None;
        }
        return match built_in(first)? {
            Selector::Gpu(gpu) if gpu.sm().is_some() => Some(Selector::Onward(gpu)),
            Selector::Family(members) if members[0].sm().is_some() => {
                let onward = Selector::Onward(members[0].clone());
                Some(Selector::List(vec![Selector::Family(members), onward]))
            }
            _ => None,
        };
    }
    if let Some(target) = target_id(name) {
        return Some(if name.contains("compute") { Selector::Virtual(target) } else { Selector::Gpu(target) });
    }
    if let Some(selector) = capability(name) {
        return Some(selector);
    }
    if Selector::is_triple(name) && !name.contains(' ') {
        return Some(Selector::Triple(name.to_owned()));
    }
    let family = GPUS.iter().filter(|gpu| alias::fold(gpu.family) == alias::fold(name));
    let members: Vec<Target> = family.map(|gpu| gpu.target.clone()).collect();
    if members.is_empty() { product(name).map(Selector::Gpu) } else { Some(Selector::Family(members)) }
}

/// Returns the selector for `native`, which stands for this machine's GPUs.
fn native_gpus() -> Result<Selector> {
    // `rocminfo` prints each GPU's ID among much else. A bare number in its output is no compute capability.
    let gpu_named = |item: &str| {
        let is_number = item.bytes().all(|byte| byte.is_ascii_digit());
        if is_number { None } else { built_in(&item.to_lowercase())?.gpu().cloned() }
    };
    let gpus = native::gpus(gpu_named);
    if gpus.is_empty() {
        return Err(Error::new(ErrorKind::Check, "`native` stands for no target: no GPU was found on this machine")
            .note("nvidia-smi, rocminfo and LLVM's offload-arch are asked, if they are on PATH")
            .help("name the GPU instead, such as h100; `fatlink targets` lists the names"));
    }
    Ok(Selector::List(gpus.into_iter().map(Selector::Gpu).collect()))
}

/// Returns the one GPU that `name` stands for. It is an error if the name stands for several.
pub(crate) fn gpu(name: &str) -> Result<Target> {
    fn single_gpu(selector: &Selector) -> Option<&Target> {
        match selector {
            Selector::Gpu(target) | Selector::Virtual(target) => Some(target),
            Selector::Family(members) if members.len() == 1 => members.first(),
            Selector::List(items) if items.len() == 1 => single_gpu(&items[0]),
            _ => None,
        }
    }
    single_gpu(&Selector::parse(name)?).cloned().ok_or_else(|| {
        Error::usage(format!("`{name}` does not name one GPU")).help(format!("`fatlink targets {name}` lists them"))
    })
}

/// Parses a target ID such as `sm_80`, `sm80` or `gfx90a:xnack+`. A triple or its first field may come before the ID,
/// as in `amdgcn-gfx906`.
fn target_id(name: &str) -> Option<Target> {
    let start = ["gfx", "sm", "compute"].iter().filter_map(|prefix| name.find(prefix)).min()?;
    let (triple, id) = name.split_at(start);
    let number = id.strip_prefix("sm").or_else(|| id.strip_prefix("compute"));
    let target = match number {
        Some(number) => Target::from_arch(&format!("sm_{}", number.trim_start_matches(['_', '-', ' '])))?,
        // A blank may follow `gfx`, or stand around a feature's colon. Anywhere else it starts another name.
        None => Target::from_arch(&id.replacen("gfx ", "gfx", 1).replace(" :", ":").replace(": ", ":"))?,
    };
    let is_its_triple = !triple.contains(' ') && Target::new(triple, "").vendor() == target.vendor();
    (triple.is_empty() || is_its_triple).then_some(target)
}

/// Parses a compute capability as PyTorch and CMake spell it: `9.0a`, `80-real`, `90-virtual`.
fn capability(name: &str) -> Option<Selector> {
    let (number, form) = name.split_at(name.find('-').unwrap_or(name.len()));
    let gpu = Target::from_arch(&format!("sm_{}", number.replacen('.', "", 1)))?;
    // A number without a dot might be part of a product's name, so it counts only if it is a known GPU's.
    let is_known = GPUS.iter().any(|known| known.target.is_refined_by(&gpu));
    let is_dotted = number.trim_end_matches(['a', 'f']).rsplit_once('.').is_some_and(|(_, minor)| minor.len() == 1);
    match form {
        _ if !is_dotted && (!is_known || number.contains('.')) => None,
        "" | "-real" => Some(Selector::Gpu(gpu)),
        "-virtual" => Some(Selector::Virtual(gpu)),
        _ => None,
    }
}

/// Parses a product's name, which AMD's features may follow, as in `mi300x:xnack+`.
fn product(name: &str) -> Option<Target> {
    let (product, features) = name.split_at(name.find(':').unwrap_or(name.len()));
    Target::from_arch(&format!("{}{features}", alias::product(product)?.target.arch()))
}

/// Returns every name of the target that a glob is tried on.
fn spellings(target: &Target) -> Vec<String> {
    let cpu = target.triple().split('-').next().unwrap_or_default();
    let mut names = vec![target.triple().to_owned()];
    if !target.arch().is_empty() {
        let processor = target.arch().split(':').next().unwrap_or_default();
        names.extend([processor.to_owned(), target.arch().to_owned(), format!("{cpu}-{}", target.arch())]);
    }
    match target.vendor() {
        // The vendor's bare prefix lets `amd-*` and `nvidia-*` match even a GPU that is in no known family.
        Vendor::Amd => names.push("amd-".to_owned()),
        Vendor::Nvidia => names.push("nvidia-".to_owned()),
        Vendor::Spirv | Vendor::Cpu => {}
    }
    let known = GPUS.iter().filter(|gpu| gpu.target.is_refined_by(target)).flat_map(|gpu| gpu.names());
    names.extend(known.flat_map(|name| [name.to_lowercase(), name.to_lowercase().replace(' ', "")]));
    names
}

/// Makes the error for a name that stands for nothing, with a suggestion if a known name is close.
fn unknown(name: &str, aliases: &[Alias]) -> Error {
    let error = Error::usage(format!("`{}` is no known target, GPU or alias", text::printable(name)));
    match alias::suggestion(name, aliases) {
        Some(close) => error.help(format!("did you mean `{close}`?")),
        None => error.help("`fatlink targets` lists the names"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picks(name: &str, arch: &str) -> bool {
        Selector::parse(name).unwrap().matches(&Target::from_arch(arch).unwrap())
    }

    #[test]
    fn products_in_any_spelling() {
        for name in ["rtx4090", "RTX 4090", "NVIDIA GeForce RTX-4090", "sm89", "nvptx64-sm_89", "Ada"] {
            assert_eq!(gpu(name).unwrap().arch(), "sm_89", "{name}");
        }
        assert_eq!(gpu("AMD Instinct MI300X:xnack+").unwrap().arch(), "gfx942:xnack+");
        assert_eq!(gpu("amdgcn-amd-amdhsa--gfx11-generic").unwrap().arch(), "gfx11-generic");
    }

    #[test]
    fn no_two_products_share_a_name() {
        for known in GPUS.iter() {
            for name in &known.products {
                assert_eq!(gpu(name).unwrap(), known.target, "{name}");
            }
        }
        assert_eq!(GPUS.len(), include_str!("gpus.txt").lines().filter(|row| !row.starts_with('#')).count());
    }

    #[test]
    fn a_processor_picks_all_its_variants() {
        assert!(picks("gfx90a", "gfx90a:xnack+") && picks("h100", "sm_90a") && picks("nvidia-ampere", "sm_86"));
        assert!(picks("gfx9*", "gfx942") && picks("mi3*", "gfx942") && picks("amd-*", "gfx909"));
        assert!(picks("amdgcn", "gfx906") && picks("nvptx64-nvidia-cuda", "sm_80"));
        assert!(!picks("gfx90a:xnack+", "gfx90a:xnack-") && !picks("sm_80", "sm_86") && !picks("sm_90a", "sm_90"));
    }

    #[test]
    fn a_typo_gets_a_suggestion() {
        assert!(Selector::parse("mi300z").unwrap_err().to_string().contains("did you mean `mi300"));
        assert!(Selector::parse("nvidia-ampeer").unwrap_err().to_string().contains("`nvidia-ampere`"));
    }

    #[test]
    fn names_as_tools_print_them() {
        for (name, arch) in [
            ("NVIDIA A100-SXM4-80GB", "sm_80"),
            ("NVIDIA A100 80GB PCIe MIG 1g.10gb", "sm_80"),
            ("NVIDIA GeForce RTX 4060 Laptop GPU", "sm_89"),
            ("NVIDIA GeForce RTX 3050 Ti Laptop GPU", "sm_86"),
            ("NVIDIA GeForce GTX 1650 with Max-Q Design", "sm_75"),
            ("Tesla V100S-PCIE-32GB", "sm_70"),
            ("NVIDIA H100 80GB HBM3", "sm_90"),
            ("NVIDIA H20-3e", "sm_90"),
            ("NVIDIA RTX 6000 Ada Generation", "sm_89"),
            ("Quadro RTX 6000", "sm_75"),
            ("Quadro T1000", "sm_75"),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120"),
            ("AMD Instinct MI300X VF", "gfx942"),
            ("AMD Radeon 780M Graphics", "gfx1103"),
            ("AMD Instinct MI250X/MI250", "gfx90a"),
            ("AMD Radeon AI PRO R9700", "gfx1201"),
            ("NVIDIA GH200 144G HBM3e", "sm_90"),
            ("NVIDIA B300 SXM6 AC", "sm_103"),
            ("NVIDIA A10-24Q", "sm_86"),
            ("Tesla K40m", "sm_35"),
            ("Orin (nvgpu)", "sm_87"),
            ("NVIDIA Thor", "sm_110"),
            ("NVIDIA Tegra X2 (nvgpu)", "sm_62"),
            ("GRID A100D-80C", "sm_80"),
            ("GRID A100DX-1-10C", "sm_80"),
            ("GRID T4-2B", "sm_75"),
            ("NVIDIA H100XM-80C", "sm_90"),
            ("NVIDIA A100-PG509-200", "sm_80"),
            ("NVIDIA GeForce RTX 4090D", "sm_89"),
            ("NVIDIA GeForce RTX 5090 D v2", "sm_120"),
            ("AMD Instinct MI300A Accelerator", "gfx942"),
            ("GPU 0: NVIDIA H200 (UUID: GPU-0b1c)", "sm_90"),
            ("name\nNVIDIA L40S", "sm_89"),
            ("8.6", "sm_86"),
            ("10.0a", "sm_100a"),
            ("90-real", "sm_90"),
        ] {
            assert_eq!(gpu(name).unwrap().arch(), arch, "{name}");
        }
        for list in [
            "7.5;8.0;9.0+PTX",
            " 7.5 8.0  9.0+ptx ",
            "75-real;80-real;90",
            "Turing+PTX; 8.0; 9.0+PTX;",
            "sm_75 sm_80 sm_90",
            "Tesla T4 A100 80GB PCIe h100",
            "Tesla T4\r\nNVIDIA A30\nNVIDIA H200\n",
        ] {
            assert!(picks(list, "sm_75") && picks(list, "sm_80") && picks(list, "sm_90") && !picks(list, "sm_86"));
        }
    }

    #[test]
    fn each_name_in_a_list_is_a_selector_of_its_own() {
        for list in ["gfx90a,gfx924", "gfx90a;gfx924", "gfx90a gfx924", "mi250x\r\ngfx924", "MI 250X  gfx924"] {
            let selectors = Selector::parse_all(&[list.to_owned()]).unwrap();
            let gpus: Vec<&str> = selectors.iter().map(|selector| selector.gpu().unwrap().arch()).collect();
            assert_eq!(gpus, ["gfx90a", "gfx924"], "{list}");
        }
        assert_eq!(Selector::names_in("RTX 40* sm_9* gfx9*", &[]).unwrap(), ["RTX 40*", "sm_9*", "gfx9*"]);
    }

    #[test]
    fn no_gpu_is_taken_for_a_part_of_the_name_before_it() {
        let aliases = [Alias::parse("laptop=rtx4060").unwrap()];
        for list in ["h100 blackwell", "A100-SXM4-40GB MIG 1g.5gb NVIDIA H100", "A100-PG509-200 h100", "a100 laptop"] {
            assert_eq!(Selector::names_in(list, &aliases).unwrap().len(), 2, "{list}");
        }
        for list in ["A100/H100", "MI250X/MI300X", "a100/sm_90"] {
            assert!(Selector::parse(list).is_err(), "{list}");
        }
    }

    #[test]
    fn no_card_of_another_architecture_is_suggested() {
        for name in
            ["RTX 6090", "B100", "H40", "RTX 6000", "Titan X", "GTX 960M", "RX 6800M", "MI400X", "RX 7700X", "rdna5"]
        {
            let error = Selector::parse(name).unwrap_err().to_string();
            assert!(!error.contains("did you mean"), "{error}");
        }
    }

    #[test]
    fn an_alias_cannot_contain_itself() {
        let error = Selector::parse_with("x", &[Alias::parse("x=h100,x").unwrap()]).unwrap_err();
        assert!(error.to_string().contains("defined by itself"));
    }
}
