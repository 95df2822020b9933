//! This file has the one table of link options. It serves `fatlink link`, the host linker's command line (its *line*),
//! the environment and option files.
//!
//! The option `NAME` is spelled `--NAME` for `fatlink link` and in option files, `--fatlink-NAME` on a host linker's
//! line, and `FATLINK_NAME` in the environment. A few options need no prefix on a linker's line.
//!
//! Callers pass arguments to [`take`], or call [`from_environment`]. Either looks the option up in [`SETTINGS`], whose
//! row stores the value in an [`Options`].

use std::{
    env,
    ffi::{OsStr, OsString},
    str::FromStr,
    time::Duration,
};

use bstr::ByteSlice;

use super::{IfPrelinked, Options, file, targets::TargetRule};
use crate::base::{Error, Result, Target, sys::files, target::alias::Alias};

/// One option of a link.
pub(crate) struct Setting {
    pub(crate) name: &'static str,
    pub(crate) action: SettingAction,
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the program prints help"))]
    pub(crate) help: &'static str,
}

/// How an option changes [`Options`].
#[derive(Clone, Copy)]
pub(crate) enum SettingAction {
    /// The option is on or off, and `--no-NAME` is its opposite.
    Switch(fn(&mut Options, bool)),
    /// The option takes a value. The string is the value's name in the help, such as `DIR`.
    Value(&'static str, fn(&mut Options, &OsStr) -> Result<()>),
}

use SettingAction::{Switch, Value};

const fn setting(name: &'static str, help: &'static str, action: SettingAction) -> Setting {
    Setting { name, action, help }
}

/// Every option, with its name, its help text and its effect.
#[rustfmt::skip]
pub(crate) const SETTINGS: &[Setting] = &[
    setting("linker", "The host linker: a path, a program on PATH, or lld, bfd, gold or mold",
        Value("PROGRAM", |options, value| store(&mut options.linker, value.into()))),
    setting("llvm-dir", "The LLVM installation that links device code",
        Value("DIR", |options, value| store(&mut options.llvm_dir, value.into()))),
    setting("cuda-path", "The CUDA toolkit",
        Value("DIR", |options, value| store(&mut options.cuda_path, value.into()))),
    setting("offload-alias", "Give a name to a list of targets",
        Value("NAME=TARGETS", |options, value| Alias::parse(text(value)?).map(|alias| options.choice.aliases.push(alias)))),
    setting("offload-options", "Read options from a file",
        Value("FILE", |options, value| file::apply(options, value.as_ref()))),
    setting("offload", "Link these targets instead of those that the build names or the inputs have",
        Value("TARGETS", |options, value| add_rules(options, value, TargetRule::Add))),
    setting("no-offload", "Leave out the targets that match",
        Value("PATTERNS", |options, value| add_rules(options, value, TargetRule::Remove))),
    setting("offload-arch", "The GPUs that the build is for, where the compiler driver does not name them",
        Value("GPUS", add_named_gpus)),
    setting("nvcc-flags", "nvcc's options for the device link, such as -dlto, where nvcc does not start the link",
        Value("FLAGS", add_nvcc_flags)),
    setting("emit-images", "Write one file for each device image, and link no program",
        Value("DIR", |options, value| store(&mut options.emit_images, value.into()))),
    setting("incremental", "Cut device LTO into parts that are cached separately",
        Switch(|options, on| options.incremental = on)),
    setting("part-size", "The number of instructions of bitcode that are worth a job of their own",
        Value("N", |options, value| store(&mut options.part_size, parsed(value)?))),
    setting("compress", "Compress CUDA and HIP fat binaries",
        Switch(|options, on| options.compress = on)),
    setting("compression-level", "How hard to compress",
        Value("N", |options, value| store(&mut options.compression_level, parsed(value)?))),
    setting("check", "Check that every registered kernel and variable is in the images [default: on]",
        Switch(|options, on| options.no_check = !on)),
    setting("if-prelinked", "What to do when another tool has linked the device code [default: note]",
        Value("note|ignore|error", set_if_prelinked)),
    setting("jobs", "The most device jobs that run at once",
        Value("N", |options, value| store(&mut options.jobs, parsed::<std::num::NonZeroUsize>(value)?.get()))),
    setting("launcher", "Run each device job through this command, such as srun",
        Value("COMMAND", set_launcher)),
    setting("work-dir", "Where temporary files go [default: TMPDIR; with a launcher, beside the output]",
        Value("DIR", |options, value| store(&mut options.work_dir, value.into()))),
    setting("cache", "Reuse the results of device jobs [default: on]",
        Switch(|options, on| options.no_cache = !on)),
    setting("cache-dir", "The cache's folder",
        Value("DIR", |options, value| store(&mut options.cache.dir, value.into()))),
    setting("cache-size", "The cache's size limit, such as 10GiB",
        Value("SIZE", |options, value| store(&mut options.cache.max_size, parsed::<bytesize::ByteSize>(value)?.as_u64()))),
    setting("cache-script-id", "Cache device tools that are scripts, launchers or plug-ins, with this text standing for all that they run and read",
        Value("TEXT", |options, value| store(&mut options.cache.script_id, value.into()))),
    setting("cache-url", "A remote cache, on an HTTP or HTTPS server",
        Value("URL", |options, value| store(&mut options.remote.url, value.to_string_lossy().into_owned()))),
    setting("cache-upload", "Store the results of device jobs in the remote cache too",
        Switch(|options, on| options.remote.upload = on)),
    setting("cache-token-file", "The file with the remote cache's token [default: the token is $FATLINK_CACHE_TOKEN]",
        Value("FILE", |options, value| store(&mut options.remote.token_file, value.into()))),
    setting("cache-timeout", "The longest that a link waits for the remote cache in all [default: 1.5]",
        Value("SECONDS", set_cache_timeout)),
    setting("dry-run", "Print the targets and commands, and link nothing",
        Switch(|options, on| options.dry_run = on)),
    setting("explain", "Say what is linked for each target, and why",
        Switch(|options, on| options.explain = on)),
    setting("verbose", "Print each command and each decision of the cache",
        Switch(|options, on| options.verbose = on)),
    setting("save-temps", "Keep the temporary files, in OUTPUT.fatlink-temps",
        Switch(|options, on| options.save_temps = on)),
    setting("trace", "Write a Chrome trace of the stages and jobs",
        Value("FILE", |options, value| store(&mut options.trace, value.into()))),
    setting("reproduce", "Capture the link in a tar file for a bug report",
        Value("FILE", |options, value| store(&mut options.reproduce, value.into()))),
];

/// Looks up an option by its name. The flag is `true` if the name is `no-NAME`, the opposite of a switch.
pub(crate) fn find(name: &str) -> Result<(&'static Setting, bool)> {
    let named = |name: &str| SETTINGS.iter().find(|setting| setting.name == name);
    if let Some(setting) = named(name) {
        return Ok((setting, false));
    }
    if let Some(setting) = name.strip_prefix("no-").and_then(named)
        && matches!(setting.action, Switch(_))
    {
        return Ok((setting, true));
    }
    let closest = SETTINGS.iter().map(|setting| (strsim::osa_distance(name, setting.name), setting.name)).min();
    let error = Error::usage(format!("fatlink has no option `{name}`"));
    Err(match closest {
        Some((0..=2, close)) => error.help(format!("did you mean `{close}`?")),
        _ => error.help("`fatlink link --help` lists the options"),
    })
}

impl Setting {
    /// Applies the option with this value. `negated` reverses a switch, for the spelling `no-NAME`.
    pub(crate) fn apply(&self, options: &mut Options, value: Option<&OsStr>, negated: bool) -> Result<()> {
        match (self.action, value) {
            (Switch(set), value) => {
                let on = match value.map(|value| value.to_string_lossy().trim().to_lowercase()).as_deref() {
                    None | Some("on" | "1" | "true" | "yes") => true,
                    Some("off" | "0" | "false" | "no") => false,
                    Some(other) => {
                        return Err(Error::usage(format!("--{} is `on` or `off`, not `{other}`", self.name)));
                    }
                };
                set(options, on != negated);
                Ok(())
            }
            // Only `--launcher` may be empty, which removes a launcher that was set before.
            (Value(_, set), Some(value)) if !value.is_empty() || self.name == "launcher" => set(options, value),
            (Value(what, _), _) => Err(Error::usage(format!("--{0} needs a value: --{0}={what}", self.name))),
        }
    }

    /// The name of the environment variable that sets the option.
    pub(crate) fn variable(&self) -> String {
        format!("FATLINK_{}", self.name.to_uppercase().replace('-', "_"))
    }

    /// Whether the option concerns only the machine that runs the link. `--reproduce` leaves such options out.
    pub(crate) fn is_local(&self) -> bool {
        self.name.starts_with("cache-") || ["launcher", "work-dir", "trace", "reproduce"].contains(&self.name)
    }

    /// Whether the option may stand on a linker's line without `--fatlink-`.
    fn needs_no_prefix(&self) -> bool {
        self.name.contains("offload") || self.name == "if-prelinked"
    }
}

/// Where options are read from, which decides their spelling.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OptionContext {
    /// The options stand among the host linker's own arguments.
    LinkerLine,
    /// Every argument is fatlink's, so the prefix `--fatlink-` is optional.
    Alone,
}

/// Applies the option at the start of `args`, and returns the number of arguments that it takes. It returns 0 if the
/// option is not fatlink's.
pub(crate) fn take(options: &mut Options, args: &[OsString], context: OptionContext) -> Result<usize> {
    let arg = args[0].as_encoded_bytes();
    if let Some(list) = arg.strip_prefix(b"-Xoffload=") {
        return add_target_options(options, list).map(|()| 1);
    }
    if let Some(pattern) = arg.strip_prefix(b"-Xarch_") {
        let option =
            args.get(1).ok_or_else(|| Error::usage(format!("{} needs an option after it", args[0].display())))?;
        options.choice.options.push((pattern.to_str_lossy().into_owned(), vec![option.clone()]));
        return Ok(2);
    }
    let Some(arg) = arg.strip_prefix(b"--") else { return Ok(0) };
    let (name, value) =
        arg.split_once_str("=").map_or((arg, None), |(name, value)| (name, Some(files::os_string(value))));
    let name = name.to_str_lossy();
    let (setting, negated) = match (name.strip_prefix("fatlink-"), context) {
        (Some(name), _) => find(name)?,
        (None, OptionContext::Alone) => find(&name)?,
        (None, OptionContext::LinkerLine) => {
            match SETTINGS.iter().find(|setting| setting.needs_no_prefix() && setting.name == name) {
                Some(setting) => (setting, false),
                // The host linker would reject this argument too, but would print the URL with any password in it.
                None if name == "cache-url" => {
                    return Err(Error::usage("on a linker line, --cache-url is spelled --fatlink-cache-url"));
                }
                None => return Ok(0),
            }
        }
    };
    let is_value = |next: &&OsString| match setting.action {
        Value(..) => *next != "--",
        Switch(_) => context == OptionContext::Alone && (*next == "on" || *next == "off"),
    };
    let separate_value = if value.is_none() { args.get(1).filter(is_value) } else { None };
    setting.apply(options, value.as_deref().or(separate_value.map(OsString::as_os_str)), negated)?;
    Ok(1 + usize::from(separate_value.is_some()))
}

/// The options that the `FATLINK_NAME` variables give. An empty variable counts as unset.
pub(crate) fn from_environment() -> Result<Options> {
    let mut options = Options::default();
    for setting in SETTINGS {
        let variable = setting.variable();
        if let Some(value) = env::var_os(&variable).filter(|value| !value.is_empty()) {
            setting
                .apply(&mut options, Some(&value), false)
                .map_err(|error| error.note(format!("{variable} says so")))?;
        }
    }
    Ok(options)
}

/// Sets an optional field. It returns a `Result` so that it can be the whole of a [`SettingAction::Value`].
fn store<T>(field: &mut Option<T>, value: T) -> Result<()> {
    *field = Some(value);
    Ok(())
}

fn text(value: &OsStr) -> Result<&str> {
    value.to_str().ok_or_else(|| Error::usage(format!("`{}` is not valid UTF-8", value.display())))
}

/// Parses an option's value, and gives a usage error if it is not valid.
pub(crate) fn parsed<T: FromStr<Err: std::fmt::Display>>(value: &OsStr) -> Result<T> {
    text(value)?
        .trim()
        .parse()
        .map_err(|cause| Error::usage(format!("`{}` is not a valid value: {cause}", value.display())))
}

fn set_if_prelinked(options: &mut Options, value: &OsStr) -> Result<()> {
    options.if_prelinked = match &*text(value)?.trim().to_lowercase() {
        "note" => IfPrelinked::Note,
        "ignore" => IfPrelinked::Ignore,
        "error" => IfPrelinked::Error,
        other => return Err(Error::usage(format!("--if-prelinked is `note`, `ignore` or `error`, not `{other}`"))),
    };
    Ok(())
}

fn set_cache_timeout(options: &mut Options, value: &OsStr) -> Result<()> {
    let timeout = Duration::try_from_secs_f64(parsed(value)?).ok().filter(|timeout| !timeout.is_zero());
    let invalid = || Error::usage(format!("--cache-timeout is a number of seconds above 0, not `{}`", value.display()));
    store(&mut options.remote.timeout, timeout.ok_or_else(invalid)?)
}

fn set_launcher(options: &mut Options, value: &OsStr) -> Result<()> {
    options.launcher = Some(split_like_shell(value, "the launcher")?).filter(|args| !args.is_empty());
    Ok(())
}

fn add_nvcc_flags(options: &mut Options, value: &OsStr) -> Result<()> {
    options.nvcc.given.extend(split_like_shell(value, "--nvcc-flags")?);
    Ok(())
}

/// Splits a value into arguments as a shell would. `what` names the value in an error.
fn split_like_shell(value: &OsStr, what: &str) -> Result<Vec<OsString>> {
    let args = shlex::bytes::split(value.as_encoded_bytes())
        .ok_or_else(|| Error::usage(format!("{what} has an unclosed quote")))?;
    Ok(args.iter().map(|arg| files::os_string(arg)).collect())
}

/// Adds one rule, which adds or removes targets, for each item of a comma-separated list of targets.
fn add_rules(options: &mut Options, list: &OsStr, rule: fn(String) -> TargetRule) -> Result<()> {
    let items = text(list)?.split(',').map(str::trim).filter(|item| !item.is_empty());
    options.choice.rules.extend(items.map(|item| rule(item.to_owned())));
    Ok(())
}

fn add_named_gpus(options: &mut Options, list: &OsStr) -> Result<()> {
    for name in text(list)?.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let unknown =
            || Error::usage(format!("`{name}` is no GPU")).help("write it like --offload-arch=sm_80,gfx90a:xnack+");
        options.choice.named_gpus.push(Target::from_arch(name).ok_or_else(unknown)?);
    }
    Ok(())
}

/// Applies the value of `-Xoffload=`, which gives options to the links of the targets that match a pattern. The value
/// is `PATTERN,OPTION,OPTION...`. As in sed, a leading punctuation mark replaces the comma as the separator:
/// `|gfx90a|-Wl,-z,defs`.
fn add_target_options(options: &mut Options, list: &[u8]) -> Result<()> {
    let (separator, list) = match list {
        [mark, rest @ ..] if mark.is_ascii_punctuation() && !b"@*?-_".contains(mark) => (*mark, rest),
        _ => (b',', list),
    };
    let mut fields = list.split(|&byte| byte == separator);
    let pattern = fields.next().unwrap_or_default().to_str_lossy().into_owned();
    let args: Vec<OsString> =
        fields.map(<[u8]>::trim_ascii).filter(|field| !field.is_empty()).map(files::os_string).collect();
    if pattern.trim().is_empty() || args.is_empty() {
        return Err(Error::usage("-Xoffload needs a pattern and at least one option")
            .help("write it like -Xoffload=gfx90a,-O3")
            .help("nvcc and -Wl, split their values at commas; there, write it like -Xoffload=:sm_80:--dlto"));
    }
    options.choice.options.push((pattern, args));
    Ok(())
}
