//! The names that people know GPUs by: families such as Hopper, products such as H100, and the user's own aliases.
//!
//! The built-in names are in `gpus.txt`. Product names are accepted as the vendors' tools print them, with brand words
//! and details of the board.
//!
//! `selector.rs` looks names up here when it parses an option that selects GPUs. A *processor* is a GPU architecture,
//! such as `sm_90` or `gfx942`, which several products may share.

use std::{
    env,
    fs::File,
    io::{self, Read},
    path::PathBuf,
    sync::LazyLock,
};

use etcetera::BaseStrategy;

use super::Target;
use crate::base::error::{Error, Result};

/// One processor, as a row of `gpus.txt`.
pub(crate) struct Gpu {
    pub(crate) target: Target,
    pub(crate) family: &'static str,
    pub(crate) products: Vec<&'static str>,
}

/// The processors in `gpus.txt`, whose columns are separated by at least two blanks.
pub(crate) static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let rows = include_str!("gpus.txt").lines().filter(|row| !row.starts_with('#'));
    rows.filter_map(|row| {
        let mut columns = row.split("  ").map(str::trim).filter(|column| !column.is_empty());
        let target = Target::from_arch(columns.next()?)?;
        let family = columns.next()?;
        Some(Gpu { target, family, products: columns.flat_map(|list| list.split(", ")).collect() })
    })
    .collect()
});

/// Words that people may put before a name, as the vendors do: "NVIDIA GeForce RTX 4090".
const BRANDS: [&str; 8] = ["nvidia", "grid", "geforce", "tesla", "amd", "instinct", "radeon", "pro"];

/// Returns a name in lower case and without blanks, hyphens or underscores, so that spellings can be compared.
pub(crate) fn squeeze(name: &str) -> String {
    name.to_lowercase().replace(|c: char| c.is_whitespace() || matches!(c, '-' | '_'), "")
}

/// Returns a name as [`squeeze`] does, and also without its leading brand words.
pub(crate) fn fold(name: &str) -> String {
    BRANDS.iter().fold(squeeze(name).as_str(), |rest, brand| rest.strip_prefix(brand).unwrap_or(rest)).to_owned()
}

/// Words that `nvidia-smi` and `rocminfo` add to a product's name, and that never change its processor.
const BOARD_DETAILS: &str = "3e ac accelerator ai d design edition generation gpu graphics hf laptop max mobile \
                         nvl oam pcie q server super ti v2 vf with workstation (nvgpu)";
/// Letters that NVIDIA adds to a product's number for an export model, or for a virtual GPU's kind of board.
const NVIDIA_BOARD_LETTERS: [&str; 5] = ["d", "dx", "l", "x", "xm"];

/// Returns the processor of a product, in any spelling. `name` is in lower case.
pub(super) fn product(name: &str) -> Option<&'static Gpu> {
    // AMD names two products that share a device ID together, as in `MI250X/MI250`.
    let mut gpus = name.split('/').map(single_product);
    let first = gpus.next()??;
    gpus.all(|other| other.is_some_and(|other| other.target == first.target)).then_some(first)
}

/// Looks one product up, dropping more and more of its name's details until it is found.
fn single_product(name: &str) -> Option<&'static Gpu> {
    let named = |name: &str| {
        let name = fold(name);
        GPUS.iter().find(|gpu| gpu.products.iter().any(|known| fold(known) == name))
    };
    let bare = without_board_details(name);
    let without_board_letters = |letters: &&str| {
        let number = bare.strip_suffix(letters).filter(|rest| rest.ends_with(|c: char| c.is_ascii_digit()))?;
        named(number).filter(|gpu| gpu.target.sm().is_some())
    };
    named(name)
        .or_else(|| named(&bare))
        .or_else(|| named(bare.strip_prefix("quadro")?))
        .or_else(|| NVIDIA_BOARD_LETTERS.iter().find_map(without_board_letters))
}

/// Returns the words of a product's name that can tell its processor, run together.
fn without_board_details(name: &str) -> String {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    // A virtual GPU's share of the memory is followed by a letter for its use.
    let is_memory =
        |word: &str| ["gb", "g", "q", "c", "b"].iter().any(|unit| word.strip_suffix(unit).is_some_and(is_number));
    let is_board_detail = |word: &&str| {
        is_memory(word)
            // "Blackwell" is part of the names of RTX PRO cards. After any other product, it names the family.
            || (*word == "blackwell" && squeeze(name).contains("rtxpro"))
            || BOARD_DETAILS.split(' ').any(|detail| detail == *word)
            || ["sxm", "hbm"].iter().any(|start| word.starts_with(start))
    };
    let is_part_number = |word: &str| word.strip_prefix("pg").is_some_and(is_number);
    let mut words: Vec<&str> = name.split([' ', '-', '_']).collect();
    // A name may end in a MIG slice's profile, as in `MIG 1g.10gb`, or in a board's part number, as in `PG509-200`.
    match words[..] {
        [.., "mig", profile] if profile.contains("g.") => words.truncate(words.len() - 2),
        [.., part, variant] if is_part_number(part) && variant.len() == 3 => words.truncate(words.len() - 2),
        [.., last] if last == "mig" || is_part_number(last) => words.truncate(words.len() - 1),
        _ => {}
    }
    // A virtual GPU that is a MIG slice has the number of its parts before its memory, as in `A100-1-5C`.
    if let [.., parts, memory] = words[..]
        && parts.len() == 1
        && is_number(parts)
        && is_memory(memory)
    {
        words.truncate(words.len() - 2);
    }
    words.into_iter().filter(|word| !is_board_detail(word)).collect()
}

impl Gpu {
    /// Returns the names of the processor's products and of its family.
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.products.iter().copied().chain([self.family])
    }
}

/// A name that the user has given to a list of other names.
#[derive(Clone, Debug)]
pub(crate) struct Alias {
    pub(crate) name: String,
    /// The names that the alias stands for, which may be aliases themselves.
    pub(crate) meaning: Vec<String>,
}

impl Alias {
    /// Reads `NAME=TARGET,TARGET`. Quotes around a name and a comma at the end are accepted.
    pub(crate) fn parse(definition: &str) -> Result<Self> {
        let bare = |word: &str| word.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'')).to_owned();
        let items = |list: &str| list.split(',').map(bare).filter(|item| !item.is_empty()).collect::<Vec<_>>();
        match definition.split_once('=').map(|(name, list)| (bare(name), items(list))) {
            Some((name, meaning)) if !name.is_empty() && !meaning.is_empty() => Ok(Self { name, meaning }),
            _ => Err(Error::usage(format!("`{definition}` does not define an alias")).help("write NAME=TARGET,TARGET")),
        }
    }
}

/// The size limit of the user's file of aliases.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// Returns the aliases in the user's file, which is read on the first call. `FATLINK_ALIASES` names the file, and the
/// default is `fatlink/aliases` in the user's configuration folder.
pub(crate) fn user_aliases() -> Result<&'static [Alias]> {
    static ALIASES: LazyLock<Result<Vec<Alias>>> = LazyLock::new(|| {
        let usual = || Some(etcetera::choose_base_strategy().ok()?.config_dir().join("fatlink/aliases"));
        let named = env::var_os("FATLINK_ALIASES").map(PathBuf::from);
        let Some(path) = named.clone().or_else(usual) else { return Ok(Vec::new()) };
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)) {
            Err(cause) if named.is_some() || cause.kind() != io::ErrorKind::NotFound => {
                return Err(Error::io("read", &path, &cause));
            }
            Ok(size) if size as u64 > MAX_FILE_SIZE => {
                return Err(Error::limit(format!("{} is over 1 MiB, the limit for an alias file", path.display())));
            }
            _ => {}
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let lines = text.lines().flat_map(|line| line.split('\r'));
        let lines = lines.map(|line| line.split('#').next().unwrap_or_default().trim()).zip(1..);
        lines
            .filter(|(line, _)| !line.is_empty())
            .map(|(line, number)| Alias::parse(line).map_err(|error| error.on_line(&path, number, 1)))
            .collect()
    });
    ALIASES.as_deref().map_err(Clone::clone)
}

/// Returns the known name that is closest to a misspelt one, if any is close.
///
/// A card that is not in the table is often one character away from a card of another architecture. A product is
/// therefore suggested only if the typing mistake comes after its number, or is an extra zero.
pub(crate) fn suggestion(typo: &str, aliases: &[Alias]) -> Option<String> {
    let typo = fold(typo);
    let through_last_digit =
        |name: &str| name[..name.rfind(|c: char| c.is_ascii_digit()).map_or(0, |last| last + 1)].to_owned();
    let digits = |name: &str| name.replace(|c: char| !c.is_ascii_digit(), "");
    let has_number =
        |gpu: &&Gpu| gpu.products.iter().any(|name| through_last_digit(&fold(name)) == through_last_digit(&typo));
    let is_one_architecture = GPUS.iter().filter(has_number).count() == 1;
    let products = GPUS.iter().flat_map(|gpu| gpu.products.iter().copied()).filter(|name| {
        let name = fold(name);
        let has_typo_after_number =
            through_last_digit(&name) == through_last_digit(&typo) && name.len() == typo.len() && is_one_architecture;
        // With a letter after it, a number that has gained a zero is not that of another card.
        let has_extra_zero = name != through_last_digit(&name) && name == typo.replacen("00", "0", 1);
        !through_last_digit(&name).is_empty() && (has_typo_after_number || has_extra_zero)
    });
    // A family must have the same first letter and digits, because RDNA and CDNA differ in only one letter.
    let is_alike = |name: &&str| digits(name) == digits(&typo) && fold(name).get(..1) == typo.get(..1);
    let groups = GPUS.iter().flat_map(|gpu| [gpu.family, gpu.target.arch()]).filter(is_alike);
    let built_in = products.chain(groups).map(|name| -> &str { name });
    let names = aliases.iter().map(|alias| alias.name.as_str()).chain(built_in);
    let scored = names.chain(["all", "native"]).map(|name| (strsim::osa_distance(&typo, &fold(name)), name));
    let (distance, name) = scored.min_by_key(|(distance, _)| *distance)?;
    (distance <= (typo.len() / 3).max(1)).then(|| name.to_lowercase().replace(' ', ""))
}
