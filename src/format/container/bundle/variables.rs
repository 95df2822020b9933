//! Reads the environment variables by which LLVM's tools are told how to compress an offload bundle, the container of
//! HIP's device code. fatlink obeys them in a link, and when it runs as `clang-offload-bundler`.

use std::{env, str::FromStr};

use crate::base::Diagnostic;

/// The values of the variables. A field is `None` if its variable is not set, or has no valid value.
#[derive(Default)]
pub(crate) struct Variables {
    pub(crate) compress: Option<bool>,
    pub(crate) level: Option<i32>,
    /// The version of the compressed bundle's format.
    pub(crate) version: Option<u16>,
    pub(crate) verbose: bool,
    /// A warning for each value that was ignored because it is no number.
    pub(crate) warnings: Vec<Diagnostic>,
}

impl Variables {
    pub(crate) fn read() -> Self {
        let mut variables = Self::default();
        if env::var_os("OFFLOAD_BUNDLER_IGNORE_ENV_VAR").is_none_or(|value| value != "1") {
            variables.compress = variables.number("OFFLOAD_BUNDLER_COMPRESS").map(|value: u64| value == 1);
            variables.level = variables.number("OFFLOAD_BUNDLER_COMPRESSION_LEVEL");
            variables.version =
                variables.number("COMPRESSED_BUNDLE_FORMAT_VERSION").filter(|version| (2..=3).contains(version));
            variables.verbose = variables.number("OFFLOAD_BUNDLER_VERBOSE") == Some(1);
        }
        variables
    }

    /// Parses the variable `name`, and adds a warning if it is set to something other than a number.
    fn number<T: FromStr>(&mut self, name: &str) -> Option<T> {
        let text = env::var(name).ok()?;
        let number = text.trim().parse().ok();
        if number.is_none() {
            self.warnings.push(Diagnostic::new(format!("ignoring {name}, since `{text}` is not a number")));
        }
        number
    }
}
