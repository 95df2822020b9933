//! Makes the registration object for a host CPU for which fatlink carries no compiled copy of `stubs/register.c`. The
//! user's compiler builds that C source, with the object's tables appended as top-level assembly.
//!
//! The *registration object* hands a program's device code to the GPU runtimes when the program starts. Its
//! `ObjectPlan` lists its sections and symbols, and a `Machine` is the host's CPU, triple and object format. The caller
//! runs the returned `Job`, which is a command with its input files.

use std::path::PathBuf;

use crate::{
    base::{
        Arena, Error, Result,
        machine::{Machine, ObjectFormat},
    },
    format::host::write::{self, ObjectPlan},
    jobs::job::{Arg, Footprint, Job, JobInput, Step},
};

/// The name of the C file in the job's working folder.
const SOURCE: &str = "registration.c";
/// The name of the object that the job writes.
const OBJECT: &str = "registration.o";

/// A job whose one output is the registration object for `plan`, which must lack its code. `compiler` is clang, or a
/// gcc that targets `machine`.
pub(crate) fn compile_job<'p>(
    plan: &'p ObjectPlan<'_>,
    machine: &Machine,
    compiler: PathBuf,
    arena: &'p Arena,
) -> Result<Job<'p>> {
    if machine.format != ObjectFormat::Elf {
        return Err(Error::unsupported(format!("fatlink cannot register device code for {}", machine.triple))
            .note("on Windows and macOS, the host CPU must be x86-64 or 64-bit Arm"));
    }
    let assembly = write::assembly(plan)?;
    let source = source_with_tables(&assembly.lines);

    let files = [(SOURCE.to_owned(), arena.keep(source.into_bytes()))].into_iter().chain(assembly.files);
    let inputs = files.map(|(name, bytes)| JobInput { name, bytes, origin: None }).collect();
    let is_clang = compiler.file_name().is_some_and(|name| name.to_string_lossy().contains("clang"));
    let mut args: Vec<Arg> = Vec::new();
    if is_clang {
        args.push(Arg::literal(format!("--target={}", machine.triple)));
    }
    let options = ["-O1", "-fPIC", "-ffreestanding", "-fno-builtin", "-fno-stack-protector", "-funwind-tables"];
    args.extend(options.into_iter().chain(["-fno-ident", "-c", SOURCE, "-o", OBJECT]).map(Arg::literal));
    Ok(Job {
        label: "registration".into(),
        inputs,
        steps: vec![Step::new(compiler, args)],
        outputs: vec![OBJECT.into()],
        footprint: Footprint::Unknown("storing it would take as long as compiling it".into()),
        query: false,
    })
}

/// The text of `stubs/register.c`, followed by an `__asm__` statement that holds the lines of `assembly`.
fn source_with_tables(assembly: &[String]) -> String {
    let mut source = String::from(include_str!("../../stubs/register.c"));
    // The assembly needs the size of a pointer, which only the compiler knows.
    source += "#define TEXT(x) #x\n#define TEXT_OF(x) TEXT(x)\n";
    source += &format!("__asm__(\".set {}, \" TEXT_OF(__SIZEOF_POINTER__) \"\\n\"\n", write::POINTER_SIZE);
    for line in assembly {
        // A question mark is escaped so that it starts no trigraph.
        source += &format!("\"{}\\n\"\n", line.replace('"', "\\\"").replace('?', "\\?"));
    }
    source += ");\n";
    source
}
