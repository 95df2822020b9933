//! An AMD kernel declares the registers, stack and shared memory of all that it may call. LLVM adds those up within one
//! module, and no linker corrects the sum, so a kernel that declares too little is loaded and computes wrong values.

use super::Findings;
use crate::{
    backend::Variant,
    base::{Diagnostic, Error, ErrorKind, ImageFormat, Prevailing, Result, Strength, text},
    format::{bitcode::Graph, payload},
    link::members::DeviceMember,
};

/// Makes an error of ThinLTO's message about a callee that stays in another module.
pub(crate) fn not_imported(variant: &Variant, log: &str, members: &[DeviceMember<'_, '_>]) -> Result<()> {
    let Some(line) = log.lines().find(|line| line.contains("Failed to import function")) else { return Ok(()) };
    let message =
        format!("ThinLTO left a function apart from its caller, so no kernel for {variant} gets its registers");
    Err(Error::new(ErrorKind::Check, message)
        .note(line)
        .note(format!("its inputs were {}", text::some_of(members.iter().map(|member| &member.unit.origin))))
        .help("compile with -foffload-lto=full in place of -foffload-lto=thin"))
}

/// Refuses the calls that lead into machine code from another file, or out of it.
pub(super) fn calls_across_machine_code(variant: &Variant, members: &[DeviceMember<'_, '_>], findings: &mut Findings) {
    let is_compiled = |member: &DeviceMember<'_, '_>| member.code.image.format() == ImageFormat::Hsaco;
    if !members.iter().any(is_compiled) {
        return;
    }
    let mut prevailing = Prevailing::default();
    for member in members {
        for symbol in &member.symbols {
            prevailing.add(symbol, (member, symbol));
        }
    }
    for caller in members {
        // A weak definition that a strong one replaces is a reference too.
        let wanted = caller.symbols.iter().filter_map(|own| {
            let (definition, strength) = prevailing.get(own.name)?;
            (!own.is_defined() || strength != Strength::Weak).then_some(definition)
        });
        let mut wanted = wanted.filter(|(callee, _)| callee.unit.id != caller.unit.id);
        let found = wanted.find(|(callee, symbol)| {
            let image = callee.code.image.bytes;
            let is_kernel =
                || payload::kernel_symbols(image).is_ok_and(|kernels| kernels.iter().any(|name| name == symbol.name));
            // A variable may be a table of functions.
            let leads_to_code = || may_call_indirectly(caller) && payload::has_device_functions(image);
            (is_compiled(caller) || is_compiled(callee)) && if symbol.function { !is_kernel() } else { leads_to_code() }
        });
        if let Some((callee, symbol)) = found {
            let compiled = if is_compiled(callee) { callee } else { caller };
            let message = format!(
                "is machine code for {variant}, so no kernel would get the registers for the call from {} to `{}` in {}",
                caller.unit.origin,
                text::demangle(symbol.name),
                callee.unit.origin
            );
            findings.errors.push(
                Diagnostic::new(message)
                    .within(&compiled.unit.origin)
                    .note("an AMD kernel declares the registers, stack and shared memory of its callees, and only LTO can count them")
                    .help("compile it to bitcode, with -fgpu-rdc or -flto"),
            );
        }
    }
}

fn may_call_indirectly(member: &DeviceMember<'_, '_>) -> bool {
    member.code.image.format() != ImageFormat::Bitcode || Graph::calls_indirectly(member.code.image.bytes)
}
