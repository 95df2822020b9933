//! Registration for a CPU with no stored code: the user's compiler builds the same C source, with the plan's tables
//! appended as assembly directives.

use std::path::PathBuf;

use crate::{
    base::{
        Arena, Error, Result,
        machine::{Machine, ObjectFormat},
    },
    format::host::write::{self, ObjectPlan},
    jobs::job::{Arg, Footprint, Job, JobInput, Step},
};

const SOURCE: &str = "registration.c";
const OBJECT: &str = "registration.o";

/// A job whose one output is the object, for a plan that has no code. `compiler` is clang, or a gcc for the machine.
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
    let mut source = String::from(include_str!("../../stubs/register.c"));
    source += "#define TEXT(x) #x\n#define TEXT_OF(x) TEXT(x)\n";
    source += &format!("__asm__(\".set {}, \" TEXT_OF(__SIZEOF_POINTER__) \"\\n\"\n", write::POINTER_SIZE);
    for line in &assembly.lines {
        source += &format!("\"{}\\n\"\n", line.replace('"', "\\\"").replace('?', "\\?"));
    }
    source += ");\n";

    let files = [(SOURCE.to_owned(), arena.keep(source.into_bytes()))].into_iter().chain(assembly.files);
    let inputs = files.map(|(name, bytes)| JobInput { name, bytes, origin: None }).collect();
    let is_clang = compiler.file_name().is_some_and(|name| name.to_string_lossy().contains("clang"));
    let mut args: Vec<Arg> = is_clang.then(|| Arg::word(format!("--target={}", machine.triple))).into_iter().collect();
    let options = ["-O1", "-fPIC", "-ffreestanding", "-fno-builtin", "-fno-stack-protector", "-funwind-tables"];
    args.extend(options.into_iter().chain(["-fno-ident", "-c", SOURCE, "-o", OBJECT]).map(Arg::word));
    Ok(Job {
        label: "registration".into(),
        inputs,
        steps: vec![Step::new(compiler, args)],
        outputs: vec![OBJECT.into()],
        footprint: Footprint::Unknown("storing it would take as long as compiling it".into()),
        query: false,
    })
}
