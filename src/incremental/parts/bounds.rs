//! Checks the register counts of the kernels in an AMD code object that an incremental link has made.
//!
//! Such a link compiles a kernel and its callees in separate jobs (*parts*), and calls [`check`] on the finished image.
//! If the check gives a [`Refusal`], an ordinary link is made instead. [`Refusal::Fault`] marks a bug in fatlink.
//!
//! A kernel declares how many vector (VGPR), accumulation (AGPR) and scalar (SGPR) registers it needs, with all that it
//! calls. The numbers must cover every callee, and must leave room for a work-group of the kernel's largest size.

use foldhash::HashMap;

use super::{
    super::{Refusal, shown},
    resources::RegisterCounts,
};
use crate::{
    base::Target,
    format::payload::{self, LaunchBound},
};

/// A work-group's waves are spread over this many SIMD units.
const SIMDS: u64 = 4;

/// Checks the kernels that `kernels` names. It maps each symbol to the least that the kernel must declare for its
/// indirect calls.
pub(in super::super) fn check(
    image: &[u8],
    target: &Target,
    kernels: &HashMap<Vec<u8>, RegisterCounts>,
) -> Result<(), Refusal> {
    if kernels.is_empty() {
        return Ok(());
    }
    for (kernel, bound) in payload::amd_launch_bounds(image)? {
        let Some(needed) = kernels.get(kernel.symbol.as_bytes()) else { continue };
        let name = shown(kernel.symbol.as_bytes());
        let registers = kernel.registers.unwrap_or(0);
        let register_counts = [
            ("vector", registers, needed.vector),
            ("accumulation", kernel.accumulation_registers.unwrap_or(0), needed.accumulation),
            ("scalar", kernel.scalar_registers.unwrap_or(0), needed.scalar),
        ];
        // Without a dynamic stack, code generation has found the indirect call to be dead.
        let shortfall =
            register_counts.into_iter().find(|(_, declared, needed)| declared < needed && bound.has_dynamic_stack);
        if let Some((kind, declared, needed)) = shortfall {
            return Err(Refusal::Fault(format!(
                "{name} declares {declared} {kind} registers, but may call a function that needs {needed}"
            )));
        }
        if registers > most_registers(target, &bound) {
            return Err(Refusal::Expected(format!(
                "{name} would need {registers} registers, which is too many for its {} threads",
                bound.threads
            )));
        }
    }
    Ok(())
}

/// The most vector registers with which a kernel can still be launched with its largest work-group.
fn most_registers(target: &Target, bound: &LaunchBound) -> u64 {
    let processor = target.amd().map_or("", |id| id.processor);
    // The registers of one SIMD unit, counted for all lanes of a wave together: registers times lanes.
    let register_file = match processor {
        "gfx90a" | "gfx940" | "gfx941" | "gfx942" | "gfx950" | "gfx9-4-generic" => 512 * 64,
        "gfx1100" | "gfx1101" | "gfx1151" | "gfx1200" | "gfx1201" => 1536 * 32,
        _ if processor.starts_with("gfx1") => 1024 * 32,
        _ => 256 * 64,
    };
    let lanes = bound.lanes.max(1);
    let waves = bound.threads.div_ceil(lanes).div_ceil(SIMDS).max(1);
    register_file / lanes / waves
}
