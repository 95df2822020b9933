//! Makes random linker command lines, in each linker's syntax, for the tests that compare fatlink's prediction of the
//! loaded objects with the real linker. A `World` is a folder of random inputs: the loose objects `fN.o`, which are in
//! no archive, the archives `libaN.a`, and the shared libraries `libdN`.

use std::fs;

use fastrand::Rng;
use object::BinaryFormat;

use super::world::{ARCHIVES, LOOSE_OBJECTS, SHARED_LIBRARIES, World};
use crate::linkers::model::LinkerKind;

/// Makes the pieces of one command line. Each `*_part` method returns one random input or option, with its values.
struct Generator<'g> {
    rng: &'g mut Rng,
    world: &'g World,
    /// The paths of the loose objects that are not yet on the command line.
    objects: Vec<String>,
    /// How many scripts have been written, which makes the name of each one unique.
    scripts: usize,
}

/// Returns the arguments of a random link in the syntax of the world's linker.
pub(super) fn random(rng: &mut Rng, world: &World) -> Vec<String> {
    let mut objects: Vec<String> = (0..LOOSE_OBJECTS).map(|number| world.path(&format!("f{number}.o"))).collect();
    rng.shuffle(&mut objects);
    let folder = world.folder.display();
    let output = world.path("out.exe");
    let start = world.path("start.o");
    let fixed = match (world.format, world.is_mingw) {
        (BinaryFormat::Elf, _) => {
            format!("-m elf_x86_64 -z muldefs --noinhibit-exec --unresolved-symbols=ignore-all -L{folder} -o {output}")
        }
        (BinaryFormat::MachO, _) => {
            format!(
                "-arch x86_64 -platform_version macos 11.0 11.0 -dylib -undefined dynamic_lookup -L{folder} -o {output}"
            )
        }
        (_, false) => format!("/force /opt:noref /entry:start /subsystem:console /libpath:{folder} /out:{output}"),
        (_, true) if world.linker == LinkerKind::LldLink => {
            format!("-m i386pep -Xlink=-force -e start -L{folder} -o {output}")
        }
        (_, true) => format!("-m i386pep --allow-multiple-definition --noinhibit-exec -e start -L{folder} -o {output}"),
    };
    let mut generator = Generator { rng, world, objects, scripts: 0 };
    let mut parts = vec![generator.object()];
    for _ in 0..generator.rng.usize(3..10) {
        parts.push(match (world.format, world.is_mingw) {
            (BinaryFormat::Elf, _) => generator.elf_part(),
            (BinaryFormat::MachO, _) => generator.darwin_part(),
            (_, false) => generator.msvc_part(),
            (_, true) => generator.mingw_part(),
        });
    }
    format!("{fixed} {start} {}", parts.join(" ")).split_ascii_whitespace().map(str::to_owned).collect()
}

impl Generator<'_> {
    fn object(&mut self) -> String {
        self.objects.pop().unwrap_or_default()
    }

    fn symbol(&mut self) -> String {
        self.world.symbol(self.rng)
    }

    fn archive(&mut self) -> String {
        self.world.path(&format!("liba{}.a", self.rng.usize(..ARCHIVES)))
    }

    fn library(&mut self) -> String {
        match self.rng.u8(..4) {
            0 => format!("-ld{}", self.rng.usize(..SHARED_LIBRARIES)),
            1 => format!("-la{}", self.rng.usize(..ARCHIVES)),
            _ => self.archive(),
        }
    }

    fn libraries(&mut self) -> String {
        [(); 3].map(|()| self.library()).join(" ")
    }

    /// Writes `text` to a new file, and returns the file's path.
    fn script(&mut self, text: String) -> String {
        self.scripts += 1;
        // The name shows the text when a line is reported.
        let name = text.replace(&self.world.path(""), "").replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let path = self.world.path(&format!("{}{name}.ld", self.scripts));
        fs::write(&path, text).unwrap();
        path
    }

    fn elf_part(&mut self) -> String {
        let linker = self.world.linker;
        match self.rng.u8(..24) {
            0 | 1 => self.object(),
            2 | 3 => format!("--start-group {} --end-group", self.libraries()),
            4 => format!("--push-state --whole-archive {} --pop-state", self.archive()),
            5 | 6 => "--as-needed".into(),
            7 => "--no-as-needed".into(),
            8 => format!("-u {}", self.symbol()),
            9 => format!("--entry={}", self.symbol()),
            10 => "--wrap s1".into(),
            11 => format!("--defsym {}=start", self.symbol()),
            12 => format!("--defsym=alias={}", self.symbol()),
            13 | 14 if linker != LinkerKind::Bfd => {
                format!("--start-lib {} {} --end-lib", self.object(), self.object())
            }
            15 => {
                let text = format!("GROUP ( {} AS_NEEDED ( {} ) )", self.libraries(), self.library());
                self.script(text)
            }
            16 if !matches!(linker, LinkerKind::Mold(..)) => {
                let text = format!("EXTERN ( {} )", self.symbol());
                self.script(text)
            }
            17 if linker == LinkerKind::Lld => "--fortran-common".into(),
            18 if self.rng.bool() => "-shared".into(),
            19 if self.rng.bool() => format!("--export-dynamic-symbol={}", self.symbol()),
            _ => self.library(),
        }
    }

    fn mingw_part(&mut self) -> String {
        match self.rng.u8(..10) {
            0 | 1 => self.object(),
            2 => format!("--start-group {} --end-group", self.libraries()),
            3 => format!("--whole-archive {} --no-whole-archive", self.archive()),
            4 => format!("-u {}", self.symbol()),
            5 => format!("--require-defined={}", self.symbol()),
            _ => self.library(),
        }
    }

    fn msvc_part(&mut self) -> String {
        match self.rng.u8(..14) {
            0 | 1 => self.object(),
            2 => format!("/WHOLEARCHIVE:{}", self.archive()),
            3 => format!("/include:{}", self.symbol()),
            4 => format!("-defaultlib:liba{}.a", self.rng.usize(..ARCHIVES)),
            5 => format!("libd{}.dll.a", self.rng.usize(..SHARED_LIBRARIES)),
            6 => format!("/alternatename:{}={}", self.symbol(), self.symbol()),
            7 => format!("/start-lib {} {} /end-lib", self.object(), self.object()),
            8 => format!("/export:{}", self.symbol()),
            _ => self.archive(),
        }
    }

    fn darwin_part(&mut self) -> String {
        match self.rng.u8(..14) {
            0 | 1 => self.object(),
            2 => format!("-force_load {}", self.archive()),
            3 => format!("-u {}", self.symbol()),
            4 if !self.objects.is_empty() => {
                let text = format!("{}\n", self.object());
                format!("-filelist {}", self.script(text))
            }
            5 if self.rng.u8(..4) == 0 => "-all_load".into(),
            6 if self.world.linker == LinkerKind::Ld64Lld => {
                format!("--start-lib {} {} --end-lib", self.object(), self.object())
            }
            _ => self.library(),
        }
    }
}
