//! Refuses calls that would leave an AMD kernel with too few registers.
//!
//! An AMD kernel declares the registers, stack and shared memory of all the functions that it may call. LLVM adds those
//! up within one module, and no linker corrects the sum. A kernel that calls into another module therefore declares too
//! little, and is loaded all the same and computes wrong values. Link-time optimisation (LTO) avoids this by merging
//! the modules, which it can do only with bitcode.
//!
//! A *member* is one piece of device code in a link, and a *variant* is the link's language and target.
//!
//! A member's `unit` is the object file that it comes from. [`calls_across_machine_code`] runs before a device link,
//! and [`not_imported`] after it.

use super::Findings;
use crate::{
    backend::Variant,
    base::{Diagnostic, Error, ErrorKind, ImageFormat, Prevailing, Result, Strength, Symbol, text},
    format::{bitcode::Graph, payload},
    link::members::DeviceMember,
};

/// Fails if the device tools' `log` says that ThinLTO has not imported a function into its caller's module.
pub(crate) fn not_imported(variant: &Variant, log: &str, members: &[DeviceMember<'_, '_>]) -> Result<()> {
    let Some(line) = log.lines().find(|line| line.contains("Failed to import function")) else { return Ok(()) };
    let message =
        format!("ThinLTO left a function apart from its caller, so no kernel for {variant} gets its registers");
    Err(Error::new(ErrorKind::Check, message)
        .note(line)
        .note(format!("its inputs were {}", text::some_of(members.iter().map(|member| &member.unit.origin))))
        .help("compile with -foffload-lto=full in place of -foffload-lto=thin"))
}

/// Refuses a call from one object to another if either of them is AMD machine code, which LTO cannot merge.
pub(super) fn calls_across_machine_code(variant: &Variant, members: &[DeviceMember<'_, '_>], findings: &mut Findings) {
    if !members.iter().any(is_machine_code) {
        return;
    }
    let mut prevailing = Prevailing::default();
    for member in members {
        for symbol in &member.symbols {
            prevailing.add(symbol, (member, symbol));
        }
    }
    for caller in members {
        // The caller uses the prevailing definition of each symbol that it leaves undefined, and of each weak symbol
        // that a stronger definition replaces.
        let used_definitions = caller.symbols.iter().filter_map(|symbol| {
            let (definition, strength) = prevailing.get(symbol.name)?;
            (!symbol.is_defined() || strength != Strength::Weak).then_some(definition)
        });
        let mut in_other_objects = used_definitions.filter(|(callee, _)| callee.unit.id != caller.unit.id);
        let uncounted_call = in_other_objects.find(|(callee, symbol)| {
            (is_machine_code(caller) || is_machine_code(callee)) && may_lead_to_call(caller, callee, symbol)
        });
        if let Some((callee, symbol)) = uncounted_call {
            let machine_code = if is_machine_code(callee) { callee } else { caller };
            let message = format!(
                "is machine code for {variant}, so no kernel would get the registers for the call from {} to `{}` in {}",
                caller.unit.origin,
                text::demangle(symbol.name),
                callee.unit.origin
            );
            findings.errors.push(
                Diagnostic::new(message)
                    .within(&machine_code.unit.origin)
                    .note("an AMD kernel declares the registers, stack and shared memory of its callees, and only LTO can count them")
                    .help("compile it to bitcode, with -fgpu-rdc or -flto"),
            );
        }
    }
}

fn is_machine_code(member: &DeviceMember<'_, '_>) -> bool {
    member.code.image.format() == ImageFormat::Hsaco
}

/// Whether the caller's reference to `symbol`, which `callee` defines, may lead to a call of the callee's code.
fn may_lead_to_call(caller: &DeviceMember<'_, '_>, callee: &DeviceMember<'_, '_>, symbol: &Symbol<'_>) -> bool {
    let image = callee.code.image.bytes;
    if symbol.function {
        // A kernel is launched and not called, and declares its own registers.
        let is_kernel =
            payload::kernel_symbols(image).is_ok_and(|kernels| kernels.iter().any(|name| name == symbol.name));
        !is_kernel
    } else {
        // A variable may be a table of function pointers.
        may_call_indirectly(caller) && payload::has_device_functions(image)
    }
}

/// Whether the member may call through a pointer. Only bitcode can show that it does not.
fn may_call_indirectly(member: &DeviceMember<'_, '_>) -> bool {
    member.code.image.format() != ImageFormat::Bitcode || Graph::calls_indirectly(member.code.image.bytes)
}
