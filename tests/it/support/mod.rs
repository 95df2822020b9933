//! A scratch folder with the compilers, fatlink's shims and a private cache at hand.

mod compile;
mod headers;
mod servers;
mod shared_fixtures;
mod simulator;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

pub use compile::*;
pub use servers::*;
pub use simulator::*;

pub const FATLINK: &str = env!("CARGO_BIN_EXE_fatlink");

/// Where `scripts/install-deps` unpacks what no system package provides.
pub fn deps_dir() -> PathBuf {
    let home = || PathBuf::from(env::var_os("HOME").unwrap()).join(".cache/fatlink-deps");
    env::var_os("FATLINK_DEPS").map_or_else(home, PathBuf::from)
}

pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// What a command did.
#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Whether the command, or a program that it started, was killed or crashed.
    fn crashed(&self) -> bool {
        const REPORTS: [&str; 7] = [
            "panicked",                   // Rust
            "PLEASE submit a bug report", // LLVM
            "failed due to signal",       // clang
            "terminated with signal",     // gcc's collect2
            "signal terminated program",  // gcc
            "was killed by",              // fatlink
            "Segmentation fault",         // a shell, or make
        ];
        // A driver exits with 1, and quotes its child's status. 255 is the ordinary failure of NVIDIA's tools.
        let mut quoted = ["failed with exit code ", "ld returned ", "] Error "]
            .into_iter()
            .flat_map(|before| self.stderr.split(before).skip(1))
            .filter_map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<i32>().ok());
        // Rust exits with 101 after a panic, and a shell gives 128 plus the number of a signal.
        matches!(self.status, None | Some(101 | 128..))
            || quoted.any(|status| matches!(status, 101 | 128..255))
            || REPORTS.iter().any(|report| self.stderr.contains(report))
    }
}

pub struct Project {
    dir: tempfile::TempDir,
}

impl Project {
    pub fn new() -> Self {
        let project = Self { dir: tempfile::Builder::new().prefix("fatlink-test").tempdir().unwrap() };
        fs::create_dir(project.path("tmp")).unwrap();
        project
    }

    /// A project in which `fatlink setup` has made the folder `$SHIMS`.
    pub fn with_shims() -> Self {
        let project = Self::new();
        project.sh("$FATLINK setup $SHIMS");
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Writes the C examples of a page. Each starts with a comment that names its file.
    pub fn write_c_blocks(&self, page: &str) {
        for block in blocks(page, "c") {
            self.write(block.split([' ', ':']).nth(1).unwrap(), &block);
        }
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("cannot read {name}: {cause}"))
    }

    /// A bash command in the project's folder. It sees `$FATLINK`, `$SHIMS`, `$FIXTURES`, `$DEPS`, `$CUDA` (a 12.9
    /// toolkit), `$LLVM` (the `bin` folder of LLVM 22), and the flags `$FEWER_HEADERS` and `$FEWER_LIBRARIES`, which speed up
    /// clang's compiles with a vendor's headers and GNU ld's links with a real runtime.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-euo", "pipefail", "-c", script]).current_dir(self.dir.path());
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("FATLINK_")) {
            command.env_remove(name);
        }
        for name in ["MAKEFLAGS", "CARGO_MAKEFLAGS", "MFLAGS", "CUDA_PATH", "CUDA_HOME", "LD_LIBRARY_PATH"] {
            command.env_remove(name);
        }
        command
            .env("FATLINK", FATLINK)
            .env("SHIMS", self.path("shims"))
            .env("FIXTURES", repo("fixtures"))
            .env("DEPS", deps_dir())
            .env("CUDA", deps_dir().join("cuda12"))
            .env("LLVM", "/usr/lib/llvm-22/bin")
            .env("FEWER_HEADERS", headers::FOR_CLANG)
            // Without this flag, GNU ld reads the symbols of all that a runtime depends on, which includes LLVM.
            .env("FEWER_LIBRARIES", "-Wl,--allow-shlib-undefined")
            // nvcc's profile passes this variable to the preprocessor, whichever build system starts nvcc.
            .env("INCLUDES", headers::FOR_NVCC)
            .env("TMPDIR", self.path("tmp"))
            .env("FATLINK_CACHE_DIR", self.path("cache"))
            .env("OMP_TARGET_OFFLOAD", "mandatory")
            .env("XDG_CONFIG_HOME", self.path("config"))
            .env("LC_ALL", "C");
        command
    }

    pub fn run(&self, script: &str) -> Outcome {
        let output = self.command(script).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Outcome { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// Runs a script that must succeed.
    #[track_caller]
    pub fn ok(&self, script: &str) -> Outcome {
        let outcome = self.run(script);
        assert_eq!(outcome.status, Some(0), "{script}\n{}{}", outcome.stdout, outcome.stderr);
        outcome
    }

    /// Runs a script that must succeed, and gives its trimmed standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.ok(script).stdout.trim().to_owned()
    }

    /// Runs a script that must fail with no crash and no temporary file left, and gives its standard error.
    #[track_caller]
    pub fn fails(&self, script: &str) -> String {
        let outcome = self.run(script);
        assert_ne!(outcome.status, Some(0), "succeeded: {script}\n{}{}", outcome.stdout, outcome.stderr);
        assert!(!outcome.crashed(), "crashed with {:?}: {script}\n{}", outcome.status, outcome.stderr);
        self.assert_no_temporaries();
        outcome.stderr
    }

    #[track_caller]
    pub fn assert_no_temporaries(&self) {
        assert_eq!(self.sh("find tmp -mindepth 1; find . -name '.fatlink-*'"), "", "temporary files were left");
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "`{word}` is missing from:\n{text}");
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(90), "waited in vain until {what}");
        thread::sleep(Duration::from_millis(25));
    }
}

/// The fenced blocks of a page that are in this language.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(repo(page)).unwrap();
    let fenced = text.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.to_owned())).collect()
}

#[test]
fn a_crash_is_told_from_a_failure() {
    let project = Project::new();
    project.sh("gcc -c -xc /dev/null -o a.o");
    for (ending, crashed) in [("exit 1", false), ("exit 101", true), ("exit 134", true), ("kill -KILL $$", true)] {
        project.write("tools/ld", format!("#!/bin/sh\n{ending}\n"));
        project.sh("chmod +x tools/ld");
        for command in ["exec tools/ld", "tools/ld; true", "gcc -Btools/ a.o", "clang-22 -Btools a.o"] {
            let outcome = project.run(command);
            assert_ne!(outcome.status, Some(0));
            assert_eq!(outcome.crashed(), crashed, "{ending} in {command}: {outcome:?}");
        }
    }
}
