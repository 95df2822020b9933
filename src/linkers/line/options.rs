//! The table of options of GNU-style linkers, and the splitter that cuts a command line into them.
//!
//! A long option has one dash or two, and its value follows `=` or is the next argument. A one-letter option's value is
//! the rest of the argument, or the next argument. So `-export-dynamic` is a long option while `-emain` is `-e main`,
//! and only a list of the long options can tell. GNU ld also takes any unambiguous start of a long option's name.
//!
//! A *line* is a linker's command line. The *host linker* links the program's CPU code, and a *device linker* links its
//! GPU code. A *row* is what the table says of one option, an `OptionSpec`.

use std::{ffi::OsString, iter, sync::LazyLock};

use bstr::ByteSlice;
use foldhash::HashMap;

use self::{OptionOwner::*, OptionValueKind::*};
use crate::base::sys::files::os_string;

/// The kind of linker that a line is for, which decides the options that it may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// The command line is for a host linker: GNU ld, gold, lld or mold.
    Host,
    /// The command line is for a device linker. It may have the host linkers' options, and also those of
    /// clang-nvlink-wrapper, nvlink, ptxas and the LLVM inside them.
    Device,
}

/// What an option's value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OptionValueKind {
    /// The value is never a file, even if a file of that name exists.
    Text,
    /// The value is a path, but not an input of the link: it is written into the program, or says where a tool is.
    Verbatim,
    /// The value is a file or folder that the linker reads.
    Read,
    /// The value is a file or folder that the linker writes.
    Written,
    /// The value names more files to read, or is a file that lists them.
    List,
    /// The value may be anything, such as an option for another tool.
    Unknown,
}

/// The linkers that an option in the table comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OptionOwner {
    /// The option is GNU ld's, for ELF or PE. Only GNU ld's option names may be shortened.
    Ld,
    /// The option belongs to gold, lld or mold.
    Others,
    /// The option exists only in [`Dialect::Device`].
    Devices,
}

/// Marks the options in the table that take the next argument as their value, unless one is joined to them.
const NEEDS_VALUE: bool = true;
/// Marks the options in the table that have no value, or have one only after `=`.
const FLAG: bool = false;

/// The known options. Each row gives an owner, whether a value is needed, the kind of value, and the options.
///
/// Commas join the spellings of one option, of which the first is its name. `!` marks an option that changes which
/// definition a name stands for, or which ones LTO must keep. A flag is left out if it has no bearing on the inputs and
/// can be mistaken for nothing else.
#[rustfmt::skip]
const TABLE: &[(OptionOwner, bool, OptionValueKind, &str)] = &[
    (Ld, NEEDS_VALUE, Text, "
        C G O Tbss Tdata Tldata-segment Trodata-segment Ttext Ttext-segment a architecture,A assert audit auxiliary,f
        compress-debug-sections ctf-share-types !defsym depaudit,P dll-search-prefix !entry,e exclude-libs
        exclude-modules-for-implib exclude-symbols !export-dynamic-symbol file-alignment filter,F !fini format,b gpsize
        hash-size hash-style heap ignore-unresolved-symbol image-base !init m major-image-version major-os-version
        major-subsystem-version max-cache-size minor-image-version minor-os-version minor-subsystem-version oformat
        orphan-handling !require-defined section-alignment section-start sort-section spare-dynamic-tags stack subsystem
        task-link trace-symbol,y !undefined,u unresolved-symbols version-exports-section !wrap z"),
    (Ld, NEEDS_VALUE, Verbatim, "dynamic-linker,I rpath soname,h"),
    (Ld, NEEDS_VALUE, Read, "
        R Y !default-script,dT !dynamic-list error-handling-script !export-dynamic-symbol-list just-symbols library,l
        library-path,L mri-script,c plugin retain-symbols-file rpath-link !script,T section-ordering-file sysroot
        !version-script"),
    (Ld, NEEDS_VALUE, Written, "Map base-file dependency-file out-implib output,o output-def"),
    (Ld, NEEDS_VALUE, List, "remap-inputs remap-inputs-file"),
    (Ld, NEEDS_VALUE, Unknown, "plugin-opt"),
    (Ld, FLAG, Written, "print-gc-sections stats"),
    (Ld, FLAG, Unknown, "
        Bdynamic,dy,call_shared Bstatic,dn,non_shared,static accept-unknown-input-arch add-needed add-stdcall-alias
        !allow-multiple-definition allow-shlib-undefined as-needed build-id check-sections copy-dt-needed-entries cref
        ctf-variables dc default-imported-symver default-symver demangle disable-new-dtags discard-all discard-locals
        discard-none dp dynamic-list-cpp-new dynamic-list-cpp-typeinfo dynamic-list-data dynamicbase eh-frame-hdr
        embedded-relocs emit-relocs enable-auto-image-base enable-auto-import enable-extra-pe-debug
        enable-linker-version enable-long-section-names enable-new-dtags enable-non-contiguous-regions
        enable-non-contiguous-regions-warnings enable-reloc-section enable-runtime-pseudo-reloc enable-stdcall-fixup
        end-group,) error-execstack error-rwx-segments error-unresolved-symbols exclude-all-symbols export-all-symbols
        export-dynamic fatal-warnings flto flto-partition force-exe-suffix force-group-allocation fuse-ld
        gc-keep-exported gc-sections help high-entropy-va large-address-aware map-whole-files nmagic,n no-as-needed
        no-fatal-warnings no-whole-archive no-warn-mismatch no-warnings noinhibit-exec nostdlib omagic,N
        package-metadata pic-executable pie pop-state print-map print-memory-usage print-output-format
        print-sysroot push-state reduce-memory-overheads relax !relocatable,r,i,Ur shared,Bshareable,dll sort-common
        split-by-file split-by-reloc start-group,( strip-all strip-debug strip-discarded target-help trace
        traditional-format undefined-version unique verbose version warn-common whole-archive"),
    (Others, NEEDS_VALUE, Text, "
        android-memtag-mode bp-compression-sort bp-startup-sort build-id-chunk-size-for-treehash
        build-id-min-file-size-for-treehash compress-sections debug delayload error-limit guard
        hash-bucket-empty-fraction icf icf-iterations incremental-patch keep-unique lto-known-safe-vtables
        opt-remarks-format opt-remarks-hotness-threshold opt-remarks-passes optimize pack-dyn-relocs rosegment-gap
        rsp-quoting split-stack-adjust-size stub-group-size target2 thinlto-cache-policy thread-count thread-count-final
        thread-count-initial thread-count-middle time-trace-granularity !undefined-glob warn-backrefs-exclude
        why-live"),
    (Others, NEEDS_VALUE, Read, "
        call-graph-ordering-file chroot directory in-implib incremental-base irpgo-profile load-pass-plugin
        symbol-ordering-file"),
    (Others, NEEDS_VALUE, Written, "
        map opt-remarks-filename pdb print-symbol-counts print-symbol-order reproduce thinlto-cache-dir"),
    (Others, NEEDS_VALUE, Unknown, "
        Xlink mllvm thinlto-distributor thinlto-distributor-arg thinlto-remote-compiler thinlto-remote-compiler-arg
        thinlto-remote-compiler-prepend-arg"),
    (Others, FLAG, Unknown, "
        apply-dynamic-relocs be8 color-diagnostics dependent-libraries end-lib execute-only fortran-common
        no-dependent-libraries no-fortran-common start-lib threads use-android-relr-tags"),
    (Others, FLAG, Written, "lto-obj-path print-archive-stats time-trace why-extract"),
    (Devices, NEEDS_VALUE, Text, "arch cpu-arch,cpu kernels-used maxrregcount variables-used"),
    (Devices, NEEDS_VALUE, Read, "uidx-file,uidx"),
    (Devices, NEEDS_VALUE, List, "options-file,optf"),
    (Devices, NEEDS_VALUE, Unknown, "Xnvvm Xptxas"),
    (Devices, FLAG, Text, "debug,g mattr mcpu"),
    (Devices, FLAG, Verbatim, "cuda-path ptxas-path"),
    (Devices, FLAG, Written, "
        dot-file,dot dwo_dir info-output-file ir-dump-directory obj-path pass-remarks-output register-link-binaries
        stats-file time"),
];

/// LLVM has too many options to list. An unlisted option is taken to read a file if its name holds one of these texts.
const FILE_READING_HINTS: &[&str] =
    &["file", "script", "plugin", "list", "path", "order", "replay", "symbols", "load", "dir"];
/// An option that holds one of these texts assumes the whole program, or makes LTO give something other than an object.
const WHOLE_PROGRAM_HINTS: &[&str] = &["whole-program", "closed-world", "internalize", "emit-llvm", "emit-asm"];

/// What the table says of one option.
#[derive(Clone, Copy)]
pub(crate) struct OptionSpec {
    pub(crate) name: &'static str,
    pub(crate) needs_value: bool,
    pub(crate) value: OptionValueKind,
    /// Whether the table marks the option with `!`.
    changes_resolution: bool,
    owner: OptionOwner,
}

impl Dialect {
    /// Looks up the option with exactly this spelling, which is given without dashes.
    pub(crate) fn row(self, spelling: &[u8]) -> Option<OptionSpec> {
        self.rows().get(spelling).copied()
    }

    fn rows(self) -> &'static HashMap<&'static [u8], OptionSpec> {
        static HOST: LazyLock<HashMap<&[u8], OptionSpec>> = LazyLock::new(|| rows(Dialect::Host));
        static DEVICE: LazyLock<HashMap<&[u8], OptionSpec>> = LazyLock::new(|| rows(Dialect::Device));
        if self == Self::Host { &HOST } else { &DEVICE }
    }

    /// Looks up a long option by its whole name, or by a prefix that only one of GNU ld's options has.
    fn long(self, start: &[u8]) -> Option<OptionSpec> {
        if start.len() > 1
            && let Some(row) = self.row(start)
        {
            return Some(row);
        }
        let long_options = self.rows().iter().filter(|(spelling, row)| row.owner == Ld && spelling.len() > 1);
        let mut matches = long_options.filter(|(spelling, _)| spelling.starts_with(start));
        match (matches.next(), matches.next()) {
            (Some((_, row)), None) => Some(*row),
            _ => None,
        }
    }
}

/// Expands the table into a map from each spelling to its option.
fn rows(dialect: Dialect) -> HashMap<&'static [u8], OptionSpec> {
    let mut rows = HashMap::default();
    for &(owner, needs_value, value, options) in TABLE {
        if owner == Devices && dialect != Dialect::Device {
            continue;
        }
        for option in options.split_ascii_whitespace() {
            let spellings = option.trim_start_matches('!').split(',');
            let name = spellings.clone().next().unwrap_or_default();
            let row = OptionSpec { name, needs_value, value, changes_resolution: option.starts_with('!'), owner };
            rows.extend(spellings.map(|spelling| (spelling.as_bytes(), row)));
        }
    }
    rows
}

/// Returns the kind of value that a device linker's option has. The option may stand inside another, as `stats-file`
/// does in `-plugin-opt=-stats-file=x`.
pub(crate) fn value_of(spelling: &str) -> OptionValueKind {
    let guessed = || if FILE_READING_HINTS.iter().any(|part| spelling.contains(part)) { Read } else { Unknown };
    Dialect::Device.row(spelling.as_bytes()).map_or_else(guessed, |row| row.value)
}

/// An option with its value, or an input file.
#[derive(Clone, Copy)]
pub(crate) struct ParsedOption<'w> {
    /// The one or two arguments that the option takes on the command line.
    pub(crate) args: &'w [OsString],
    /// The option's name in the table, or else the text between its dashes and `=`. An input file has no name.
    pub(crate) name: Option<&'w str>,
    pub(crate) value: Option<&'w [u8]>,
    /// What the table says of the option, if it is listed.
    pub(crate) row: Option<OptionSpec>,
}

/// Cuts a line into its options and input files.
pub(crate) fn split(mut args: &[OsString], dialect: Dialect) -> impl Iterator<Item = ParsedOption<'_>> {
    iter::from_fn(move || {
        let option = ParsedOption::first(args, dialect)?;
        args = &args[option.args.len()..];
        Some(option)
    })
}

impl<'w> ParsedOption<'w> {
    /// Reads the option or input file that `args` start with.
    pub(crate) fn first(args: &'w [OsString], dialect: Dialect) -> Option<Self> {
        let arg = args.first()?.as_encoded_bytes();
        let (body, one_dash) = match arg {
            [b'-', b'-', body @ ..] => (body, false),
            [b'-', body @ ..] if !body.is_empty() => (body, true),
            _ => return Some(Self { args: &args[..1], name: None, value: None, row: None }),
        };
        let (name, joined) = body.split_once_str("=").map_or((body, None), |(name, value)| (name, Some(value)));
        let is_llvm_option = dialect == Dialect::Device && is_llvm_style(name, joined.is_some());
        let may_be_short = one_dash && !is_llvm_option;
        let long = if may_be_short && is_short_option(name) { None } else { dialect.long(name) };
        // A short option is one letter, and the rest of the argument is its value.
        let short = || {
            if !may_be_short {
                return None;
            }
            let (letter, rest) = body.split_at_checked(1)?;
            let row = dialect.row(letter).filter(|row| row.needs_value || rest.is_empty())?;
            Some((Some(row), Some(rest).filter(|rest| !rest.is_empty())))
        };
        let (row, joined) = if long.is_some() { (long, joined) } else { short().unwrap_or((None, joined)) };
        let takes_next_arg = joined.is_none() && row.is_some_and(|row| row.needs_value);
        let next = if takes_next_arg { args.get(1) } else { None };
        // An unknown option such as `--m` keeps its dashes, so that it does not pass for the table's `m`.
        let written = if name.len() == 1 && !one_dash { arg } else { name };
        Some(Self {
            args: &args[..1 + usize::from(next.is_some())],
            name: Some(row.map_or_else(|| written.to_str().unwrap_or_default(), |row| row.name)),
            value: joined.or(next.map(|next| next.as_encoded_bytes())),
            row,
        })
    }

    /// Returns the option's value, if the option has this `name`.
    pub(crate) fn value_if(&self, name: &str) -> Option<OsString> {
        if self.name == Some(name) { self.value.map(os_string) } else { None }
    }

    /// Whether the option needs a value and the command line ended first. For an option that was read from a single
    /// argument, this tells whether it takes the next argument as its value.
    pub(crate) fn lacks_value(&self) -> bool {
        self.value.is_none() && self.row.is_some_and(|row| row.needs_value)
    }

    /// Whether the option changes which definition a name stands for, or which ones LTO must keep.
    pub(crate) fn changes_resolution(&self) -> bool {
        self.row.is_some_and(|row| row.changes_resolution) || (self.name == Some("z") && self.value == Some(b"muldefs"))
    }

    /// Whether the option assumes the whole program, or makes LTO give something other than an object.
    pub(crate) fn assumes_whole_program(&self) -> bool {
        let mut options = self.args.iter().map(|arg| arg.as_encoded_bytes()).filter(|arg| arg.starts_with(b"-"));
        options.any(|arg| WHOLE_PROGRAM_HINTS.iter().any(|part| arg.contains_str(part)))
    }
}

/// Whether a name after one dash must be a one-letter option. That is so for a single letter, and for `-oFILE` and
/// `-lNAME`, apart from a few long options that start with those letters.
fn is_short_option(name: &[u8]) -> bool {
    const LONG: [&str; 5] = ["library", "opt-remarks", "orphan-handling", "out-implib", "output-def"];
    name.len() < 2 || (matches!(name[0], b'o' | b'l') && !LONG.iter().any(|long| name.starts_with(long.as_bytes())))
}

/// Whether a device linker's option looks like a long option of LLVM's or NVIDIA's tools. They write long options with
/// one dash, even those that start like `-l`, `-o` or `-u`.
fn is_llvm_style(name: &[u8], has_value: bool) -> bool {
    let is_name_with_value = has_value && name.len() > 1 && !matches!(name[0], b'L' | b'z');
    is_name_with_value || name.starts_with(b"lto-") || name.starts_with(b"use-") || name == b"optf" || name == b"uidx"
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each option as `NAME:VALUE`.
    fn options(line: &str, dialect: Dialect) -> Vec<String> {
        let args: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        let show = |option: ParsedOption<'_>| {
            format!("{}:{}", option.name.unwrap_or("input"), option.value.unwrap_or_default().as_bstr())
        };
        split(&args, dialect).map(show).collect()
    }

    #[test]
    fn every_spelling_gives_the_same_name() {
        assert_eq!(options("-u f -uf --undefined=f -undefined f", Dialect::Host), ["undefined:f"; 4]);
        assert_eq!(
            options("-emain -export-dynamic --whole-arch a.o --new=1", Dialect::Host),
            ["entry:main", "export-dynamic:", "whole-archive:", "input:", "new:1"]
        );
    }

    #[test]
    fn device_linkers_have_long_options_that_start_like_letters() {
        let line = "-lto-O3 -optf x -lm";
        assert_eq!(options(line, Dialect::Host), ["library:to-O3", "output:ptf", "input:", "library:m"]);
        assert_eq!(options(line, Dialect::Device), ["lto-O3:", "options-file:x", "library:m"]);
    }
}
