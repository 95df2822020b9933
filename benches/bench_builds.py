"""What a developer waits for after an edit, with the compile: bench_builds.py [one_file] [edit_and_build]."""

import shlex
import sys
from pathlib import Path

import shapes
import workload
from bench_incremental import RUNS, Links, amd_kernels, output_of
from harness import ROOT, Contender, Word, fatlink, race, shims, verdict, work_folder

BARE_HIP: list[Word] = ["clang-22", "-x", "hip", "-nogpulib", "-nogpuinc", "-include", ROOT / "fixtures/include/gpu.h"]
FORGET_EDIT = "rm -rf scratch; cp -al before-edit scratch"


def race_with_cpu_time(contenders: list[Contender], folder: Path) -> list[float]:
    """The median seconds of each command. It also prints the CPU time of each one's last run."""
    for index, contender in enumerate(contenders):
        contender.command = ["/usr/bin/time", "-f%U %S", f"-ocpu{index}", *contender.command]
    seconds = list(race(contenders, folder, RUNS).values())
    for index, contender in enumerate(contenders):
        cpu = sum(map(float, (folder / f"cpu{index}").read_text().split()))
        print(f"  {contender.name:<52} {cpu:9.2f} s of CPU", flush=True)
    return seconds


def one_file() -> None:
    """Compiles 64 kernels without RDC. The edit changes one of them."""
    folder, gpu = work_folder("one-file-without-rdc"), "gfx942"
    source = workload.LIMITER + shapes.one_file_source()
    versions = {
        "before": f"#define OFFSET 0\n{source}",
        "comment": f"// A comment\n#define OFFSET 0\n{source}",
        "edited": f"#define OFFSET 1\n{source}",
    }
    for name, text in versions.items():
        (folder / f"{name}.txt").write_text(text)
    stock: list[Word] = [*BARE_HIP, "-O3", f"--offload-arch={gpu}", "-c", "kernels.hip"]
    ours: list[Word] = [*stock, "-B", shims(), "--offload-new-driver", "-o", "in-parts.o"]

    def settings(cache: str) -> dict[str, str]:
        return {"FATLINK_INCREMENTAL": "1", "FATLINK_CACHE_DIR": str(folder / cache)}

    def in_parts(name: str, version: str, cache: str) -> Contender:
        return Contender(f"fatlink, {name}", ours, f"cp {version}.txt kernels.hip; {cache}", settings("scratch"))

    (folder / "kernels.hip").write_text(versions["before"])
    output_of(ours, folder, settings("before-edit"))
    print(f"64 kernels in one file, without RDC, for {gpu}", flush=True)
    contenders = [
        Contender("clang's own compile", [*stock, "-o", "stock.o"], "cp edited.txt kernels.hip"),
        in_parts("empty cache", "before", "rm -rf scratch"),
        in_parts("a new comment", "comment", FORGET_EDIT),
        in_parts("one kernel edited", "edited", FORGET_EDIT),
    ]
    theirs, cold, _, edited = race_with_cpu_time(contenders, folder)
    verdict("an edit compiles at least 1.4x", f"{theirs / edited:.2f}x", theirs / edited >= 1.4)
    verdict("a cold compile is no slower", f"{theirs / cold:.2f}x", cold <= theirs)

    for name in ("stock", "in-parts"):
        output_of([fatlink(), "extract", f"{name}.o", "-o", f"{name}.{gpu}"], folder)
    wanted, found = (amd_kernels(folder / f"{name}.{gpu}") for name in ("stock", "in-parts"))
    same = sum(found.get(name) == kernel for name, kernel in wanted.items())
    verdict("the same instructions and descriptors", f"{same} of {len(wanted)} kernels", same == len(found) == 64)


def edit_and_build() -> None:
    """Compiles the one edited unit of the relocatable program, and links."""
    links = Links(workload.build())
    links.describe("an edit to one of 32 files, compiled and linked")
    flags = ["--offload-new-driver", "-fgpu-rdc", "-O2", f"--offload-arch={workload.AMD_GPUS}"]
    # The other units have this version too, and it becomes a module flag.
    flags += ["-Xclang", "-target-sdk-version=12.0"]
    compile_edit: list[Word] = [*BARE_HIP, *flags, "-DOFFSET=1", "-c", "unit0.cpp", "-o", "unit0.built.o"]

    def after_compile(link: list[Word]) -> list[Word]:
        words = ["unit0.built.o" if word == "unit0.o" else word for word in link]
        return ["sh", "-c", " && ".join(shlex.join(map(str, command)) for command in (compile_edit, words))]

    contenders = [
        Contender("the compile alone", compile_edit),
        Contender("with LLVM's wrapper", after_compile(links.llvm().command)),
        Contender("with fatlink --incremental", after_compile(links.ours()), FORGET_EDIT, links.settings("scratch")),
    ]
    _, theirs, ours = race_with_cpu_time(contenders, links.folder)
    verdict("the whole build is faster", f"{theirs / ours:.1f}x", ours < theirs)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (one_file, edit_and_build)}
    if not set(sys.argv[1:]) <= set(sections):
        sys.exit(__doc__)
    for section in sys.argv[1:] or sections:
        sections[section]()
