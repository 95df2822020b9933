//! AMD target IDs, such as `gfx90a:sramecc+:xnack-`: a processor, and the settings of the features that code needs.
//!
//! A generic processor, such as `gfx9-generic`, stands for several real ones. See
//! <https://llvm.org/docs/AMDGPUUsage.html#target-id>.
//!
//! The two features are `sramecc` (error correction for on-chip memory) and `xnack` (retrying after a page fault). This
//! file parses and prints IDs, and compares them for `Target`.

use std::fmt;

/// Each generic processor, with the real processors that run its code.
const GENERIC: &[(&str, &[&str])] = &[
    ("gfx9-generic", &["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"]),
    ("gfx9-4-generic", &["gfx942", "gfx950"]),
    ("gfx10-1-generic", &["gfx1010", "gfx1011", "gfx1012", "gfx1013"]),
    ("gfx10-3-generic", &["gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"]),
    (
        "gfx11-generic",
        &["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx1154"],
    ),
    ("gfx11-7-generic", &["gfx1170", "gfx1171", "gfx1172"]),
    ("gfx12-generic", &["gfx1200", "gfx1201"]),
    ("gfx12-5-generic", &["gfx1250", "gfx1251"]),
    ("gfx13-generic", &["gfx1310"]),
];

/// Returns the processor for the version that follows `amdgpu` in a triple. A version with two characters after its dot
/// is a real processor's, as `9.0a` is `gfx90a`. Any other must be a generic one's, as `9.4` is `gfx9-4-generic`.
pub(super) fn processor_of_version(version: &str) -> Option<String> {
    match version.split_once('.') {
        Some((major, model)) if model.len() == 2 => Some(format!("gfx{major}{model}")),
        _ => {
            let name = format!("gfx{}-generic", version.replace('.', "-"));
            GENERIC.iter().any(|(generic, _)| *generic == name).then_some(name)
        }
    }
}

/// A parsed target ID. A feature that is `None` is not given, so the code runs with it on or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AmdId<'a> {
    pub(crate) processor: &'a str,
    pub(crate) sramecc: Option<bool>,
    pub(crate) xnack: Option<bool>,
}

impl<'a> AmdId<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        let mut fields = text.split(':');
        let processor = fields.next()?;
        let model = processor.strip_prefix("gfx")?;
        if !model.starts_with(|c: char| c.is_ascii_digit())
            || !model.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            return None;
        }
        let mut id = Self { processor, sramecc: None, xnack: None };
        for field in fields {
            let (feature, on) = match field {
                "sramecc+" | "sramecc-" => (&mut id.sramecc, field.ends_with('+')),
                "xnack+" | "xnack-" => (&mut id.xnack, field.ends_with('+')),
                _ => return None,
            };
            if feature.replace(on).is_some() {
                return None;
            }
        }
        Some(id)
    }

    pub(crate) fn is_generic(&self) -> bool {
        self.processor.ends_with("-generic")
    }

    /// Whether the processor is `other`'s, or a generic one that includes it.
    pub(crate) fn covers_processor(&self, other: &AmdId<'_>) -> bool {
        self.processor == other.processor
            || GENERIC.iter().any(|(name, members)| *name == self.processor && members.contains(&other.processor))
    }

    /// Whether code for this ID runs wherever code for `other` does.
    pub(super) fn fits(&self, other: &AmdId<'_>) -> bool {
        let allows = |mine: Option<bool>, theirs: Option<bool>| mine.is_none() || mine == theirs;
        self.covers_processor(other) && allows(self.sramecc, other.sramecc) && allows(self.xnack, other.xnack)
    }

    /// Returns the intersection of two IDs: the ID of the GPUs that run code for both, if there are any.
    pub(crate) fn meet(&self, other: &Self) -> Option<Self> {
        let both = |left: Option<bool>, right: Option<bool>| match (left, right) {
            (Some(left), Some(right)) if left != right => None,
            _ => Some(left.or(right)),
        };
        let processor = if self.covers_processor(other) {
            other.processor
        } else if other.covers_processor(self) {
            self.processor
        } else {
            return None;
        };
        Some(Self { processor, sramecc: both(self.sramecc, other.sramecc)?, xnack: both(self.xnack, other.xnack)? })
    }

    /// Returns a sort key that puts generic processors first, and shorter model numbers before longer ones.
    pub(super) fn rank(&self) -> (bool, usize) {
        (!self.is_generic(), self.processor.len())
    }
}

impl fmt::Display for AmdId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.processor)?;
        for (name, setting) in [("sramecc", self.sramecc), ("xnack", self.xnack)] {
            if let Some(on) = setting {
                write!(f, ":{name}{}", if on { '+' } else { '-' })?;
            }
        }
        Ok(())
    }
}
