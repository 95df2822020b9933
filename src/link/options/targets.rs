//! The options with which the user chooses the device links, and their syntax: `--offload` adds targets, `--no-offload`
//! removes them, and `-Xoffload` gives options to those that match a pattern. `link/targets/choice.rs` applies them.
//!
//! A *device link* links the device code for one GPU into an *image*. A *variant* is one device link: a language, a
//! target, an optional name and its options. A *JIT* variant makes an image that is compiled when the program loads it,
//! such as PTX.

use std::ffi::OsString;

use wildmatch::WildMatch;

use crate::{
    backend::Variant,
    base::{
        Error, Result, Target,
        target::{Selector, alias::Alias},
    },
};

/// The user's options about targets, before they are compared with the inputs.
#[derive(Clone, Debug, Default)]
pub(crate) struct TargetChoice {
    /// The items of `--offload` and `--no-offload`, in the order in which they apply.
    pub(crate) rules: Vec<TargetRule>,
    /// Each pattern of `-Xoffload` and `-Xarch_`, with the options for the links that it matches.
    pub(crate) options: Vec<(String, Vec<OsString>)>,
    /// The names that `--offload-alias` defines.
    pub(crate) aliases: Vec<Alias>,
    /// The GPUs of `--offload-arch`.
    pub(crate) named_gpus: Vec<Target>,
}

/// One item of `--offload` or `--no-offload`. Its text is a [`TargetSpec`].
#[derive(Clone, Debug)]
pub(crate) enum TargetRule {
    Add(String),
    Remove(String),
}

/// A parsed `[jit-]TARGETS[@NAME]`, which is the syntax of both rules and patterns. `TARGETS` is a GPU, a family, an
/// alias or a wildcard. `@NAME` tells apart several links for one GPU, as in `gfx90a@fast`.
pub(crate) struct TargetSpec {
    /// The targets, or `None` for `native`, which stands for the GPUs of this machine.
    selector: Option<Selector>,
    /// The text after `@`, which names a variant or matches the names of variants.
    pub(in crate::link) name: Option<String>,
    /// Whether only JIT variants are meant, as by `jit-gfx90a` or `compute_80`.
    pub(in crate::link) jit: bool,
    /// Whether an NVIDIA architecture is spelled out with no wildcard. `sm_80` then does not match the JIT variant
    /// `compute_80`.
    is_exact_sm: bool,
}

impl TargetSpec {
    pub(crate) fn parse(text: &str, aliases: &[Alias]) -> Result<Self> {
        let (targets, name) = text.split_once('@').map_or((text, None), |(targets, name)| (targets, Some(name.trim())));
        let is_name_character = |c: char| c.is_ascii_alphanumeric() || "_-.*?".contains(c);
        if name.is_some_and(|name| name.is_empty() || !name.chars().all(is_name_character)) {
            return Err(Error::usage(format!("`{text}` has no valid name after `@`"))
                .help("use letters, digits, `_`, `-` and `.`"));
        }
        let starts_with_number = |text: &str| {
            text.trim_start_matches(['_', '-', ' ']).starts_with(|c: char| c.is_ascii_digit() || c == '*' || c == '?')
        };
        let targets = targets.trim().to_lowercase();
        if targets.contains("+ptx") || targets.contains("-virtual") {
            return Err(Error::usage(format!("`{text}` does not name the targets of a link"))
                .help("name the cubins and the PTX apart, as in `sm_90,compute_90`"));
        }
        // `compute_80` is NVIDIA's name for the JIT form of `sm_80`.
        let (targets, jit) = if let Some(rest) = targets.strip_prefix("jit-") {
            (rest.to_owned(), true)
        } else if let Some(rest) = targets.strip_prefix("compute")
            && starts_with_number(rest)
        {
            (format!("sm{rest}"), true)
        } else {
            (targets, false)
        };
        let selector = match targets.as_str() {
            "native" => None,
            "" | "device" if !text.trim().is_empty() => Some(Selector::parse("all")?),
            other => Some(Selector::parse_with(other, aliases)?),
        };
        let is_exact_sm = targets.strip_prefix("sm").is_some_and(starts_with_number) && !targets.contains(['*', '?']);
        Ok(Self { selector, name: name.map(str::to_owned), jit, is_exact_sm })
    }

    /// The selector, with `native` replaced by these devices.
    pub(in crate::link) fn selector(&self, native: &[Target]) -> Selector {
        self.selector.clone().unwrap_or_else(|| Selector::List(native.iter().cloned().map(Selector::Gpu).collect()))
    }

    pub(in crate::link) fn matches(&self, variant: &Variant, native: &[Target]) -> bool {
        let form_matches = match (self.jit, variant.jit) {
            (true, is_jit) => is_jit,
            (false, false) => true,
            // A pattern covers JIT variants too, and so does a name. A bare `sm_80` means the cubin alone.
            (false, true) => !self.is_exact_sm || self.name.is_some(),
        };
        let name_matches =
            |pattern: &String| variant.name.as_ref().is_some_and(|name| WildMatch::new(pattern).matches(name));
        form_matches && self.name.as_ref().is_none_or(name_matches) && self.selector(native).matches(&variant.target)
    }
}

impl TargetChoice {
    /// Whether any rule or pattern is `native`, so that this machine's GPUs must be looked up.
    pub(crate) fn asks_for_native(&self) -> bool {
        let rules = self.rules.iter().map(|(TargetRule::Add(text) | TargetRule::Remove(text))| text);
        let mut specs = rules.chain(self.options.iter().map(|(pattern, _)| pattern));
        specs.any(|text| TargetSpec::parse(text, &self.aliases).is_ok_and(|spec| spec.selector.is_none()))
    }

    /// The options that `-Xoffload` gives to the host linker, through the patterns `host` and `all`.
    pub(crate) fn host_options(&self) -> Vec<OsString> {
        let for_host =
            self.options.iter().filter(|(pattern, _)| is_keyword(pattern, "host") || is_keyword(pattern, "all"));
        for_host.flat_map(|(_, args)| args.iter().cloned()).collect()
    }

    /// The patterns of `-Xoffload` that may match a device link, each with its options.
    pub(in crate::link) fn device_options(&self) -> impl Iterator<Item = &(String, Vec<OsString>)> {
        self.options.iter().filter(|(pattern, _)| !is_keyword(pattern, "host"))
    }

    /// Whether the rules replace the default targets, which they do if the first rule is an `--offload`.
    pub(in crate::link) fn starts_empty(&self) -> bool {
        matches!(self.rules.first(), Some(TargetRule::Add(_)))
    }
}

fn is_keyword(pattern: &str, keyword: &str) -> bool {
    pattern.trim().eq_ignore_ascii_case(keyword)
}
