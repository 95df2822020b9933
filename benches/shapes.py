"""Programs of several shapes for the benchmarks of incremental links. In each, unit0.edit.o has one function edited."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from harness import ROOT, Word, work_folder
from workload import AMD_GPUS, LIMITER, STENCIL, TILE_WIDTHS, Workload

# The workload's kernel, which is edited only in its instance 0. As a device function, it is part of its caller.
KERNEL = STENCIL.replace("#pragma once", "").replace("+ OFFSET", "+ (Block ? 0 : OFFSET)")
FUNCTION = KERNEL.replace("__global__", "__attribute__((device, always_inline))")


def build(name: str, sources: dict[str, str], gpus: str = AMD_GPUS, debug: bool = False) -> Workload:
    """Compiles what is missing, for a shared library."""
    folder = work_folder(f"{name}-{gpus.replace(',', '-')}" + "-g" * debug)
    flags: list[Word] = ["--offload-new-driver", "-fgpu-rdc", "-nogpulib", "-O2", f"--offload-arch={gpus}"]
    compiler = ["clang-22", "-x", "hip", *flags, "-nogpuinc", "-fPIC", "-include", ROOT / "fixtures/include/gpu.h"]
    sources = {"limiter": LIMITER, **sources}
    for unit, text in sources.items():
        (folder / f"{unit}.cpp").write_text(text)

    def compile_unit(output: str) -> None:
        unit = output.split(".")[0]
        own = [f"-cuid={unit}", f"-DOFFSET={int('.edit' in output)}", *["-g"] * debug]
        if not (folder / output).exists():
            subprocess.run([*compiler, *own, "-c", f"{unit}.cpp", "-o", output], cwd=folder, check=True)

    objects = [f"{unit}.o" for unit in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_unit, ["unit0.edit.o", *objects]))
    return Workload(folder, [*flags, "--hip-link", "-no-hip-rt", "-shared"], objects)


def one_file_source() -> str:
    """A template library: 64 kernels in one file."""
    launches = "".join(f"  sweep<{index}, 6><<<1, 1>>>(grid, grid, grid, 8);\n" for index in range(64))
    return f"{KERNEL}void advance(float *grid) {{\n{launches}}}\n"


def one_file() -> Workload:
    return build("one-file", {"unit0": one_file_source()})


def helpers(debug: bool) -> Workload:
    """One file has 32 helpers, each of which the four kernels of one other file call."""
    body = "{ return left > right ? left * right + STEP : left - right / 2; }\n"
    functions = [
        f"__device__ float helper{index}(float left, float right) " + body.replace("STEP", f"{index or 'OFFSET'} + 1")
        for index in range(32)
    ]
    sources = {"unit0": "".join(functions)}
    for index in range(32):
        launches = "".join(f"  sweep<{index + 1}, {width}><<<1, 1>>>(grid, grid, grid, 8);\n" for width in TILE_WIDTHS)
        kernel = KERNEL.replace("limiter", f"helper{index}")
        sources[f"caller{index}"] = f"{kernel}void advance{index}(float *grid) {{\n{launches}}}\n"
    return build("helpers", sources, debug=debug)


def steps(count: int, head: str, source: str, attributes: str = "") -> dict[str, str]:
    """Files with one device function each, which reads from `source`."""
    sources = {}
    for index in range(count):
        calls = "".join(f"  sweep<{index}, {width}>({source}, grid, grid, cells);\n" for width in TILE_WIDTHS)
        sources[f"unit{index}"] = (
            f"{head}__device__ {attributes}void step{index}(float *grid, int cells) {{\n{calls}}}\n"
        )
    return sources


def switch(count: int = 32) -> Workload:
    """Like `table`, but the functions are never inlined and the kernel calls them by name, as in RCCL's default build."""
    sources = steps(count, FUNCTION, "grid", "__attribute__((noinline)) ")
    declarations = "".join(f"__device__ void step{index}(float *, int);\n" for index in range(count))
    cases = "".join(f"  case {index}: step{index}(grid, cells); break;\n" for index in range(count))
    kernel = f"__global__ void choose(float *grid, int i, int cells) {{ switch (i) {{\n{cases}}} }}"
    return build(f"switch-{count}", {**sources, "choose": declarations + kernel})


def table(count: int = 32, gpus: str = AMD_GPUS, shared_memory: bool = False) -> Workload:
    """A collectives library: each file has one function, and one kernel calls them all through a table."""
    head = FUNCTION + "inline __shared__ float staging[512];\n" * shared_memory
    source = "staging" if shared_memory else "grid"
    sources = steps(count, head, source)
    names = [f"step{index}" for index in range(count)]
    sources["choose"] = (
        head
        + "".join(f"__device__ void {name}(float *, int);\n" for name in names)
        + f"__device__ void (*steps[])(float *, int) = {{{', '.join(names)}}};\n"
        + f"__global__ void choose(float *grid, int i, int cells) {{ {source}[cells] = *grid; steps[i](grid, cells); }}"
    )
    return build(f"table-{count}" + "-shared" * shared_memory, sources, gpus)


def unused_table() -> Workload:
    """32 small kernels call a helper whose file also has 25 MB of constants that none of them uses."""
    rows = ", ".join(f'"{row:07} {"0123456789" * 99}"' for row in range(25_000))
    sources = {
        "unit0": f"static const char rows[][1000] = {{{rows}}};\n"
        "__device__ char look_up(int row, int column) { return rows[row][column]; }\n"
        "__device__ int scale(int x) { return x * 3 + OFFSET; }\n"
    }
    for index in range(32):
        launch = f"void advance{index}(float *grid) {{ sweep<{index}, 4><<<1, 1>>>(grid, grid, grid, 8); }}\n"
        kernel = KERNEL.replace("lane = LANE", "lane = scale(LANE)")
        sources[f"caller{index}"] = f"__device__ int scale(int);\n{kernel}{launch}"
    return build("unused-table", sources, "gfx90a")
