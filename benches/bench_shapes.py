"""Incremental links of several shapes beside LLVM's wrapper: bench_shapes.py [SECTION...]. The default is all."""

import json
import os
import re
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import realistic
import shapes
import workload
from bench_incremental import RUNS, Links, output_of
from harness import LLVM, Contender, fatlink, race, verdict


def measure(title: str, links: Links, goal: float) -> None:
    """Also prints how the work is divided, since total over longest bounds the gain on many cores."""
    links.describe(title)
    cold = links.cold()
    cold.env = {**(cold.env or {}), "FATLINK_TRACE": "trace.json"}
    llvm, first, relink = race([links.llvm(), cold, links.relink()], links.folder, RUNS).values()
    events = json.loads((links.folder / "trace.json").read_text())["traceEvents"]
    jobs = [event["dur"] / 1e6 for event in events if event.get("cat") == "job"]
    print(f"  {len(jobs)} jobs, {sum(jobs):.1f} s in total, the longest {max(jobs):.2f} s")
    verdict(f"a relink at least {goal}x", f"{llvm / relink:.1f}x", llvm / relink >= goal)
    verdict("a cold link no slower than LLVM's default", f"{llvm / first:.2f}x", first <= llvm)


def kernels() -> None:
    measure("32 files with 4 kernels each", Links(workload.build()), 21)
    measure("64 kernels in one file", Links(shapes.one_file()), 12)


def helpers() -> None:
    for debug in (False, True):
        measure("32 helpers in one file" + ", -g" * debug, Links(shapes.helpers(debug)), 12)


def images(links: Links, gpu: str) -> list[Path]:
    """That of the whole link, and that of the link in parts."""
    for name in ("whole", "in-parts"):
        output_of([fatlink(), "extract", name, "--target", gpu, "-o", f"{name}.{gpu}"], links.folder)
    return [links.folder / f"{name}.{gpu}" for name in ("whole", "in-parts")]


def functions(image: Path) -> dict[str, list[str]]:
    """Each function's instructions, without the padding after it and the distances to other symbols."""
    listing = output_of([LLVM / "llvm-objdump", "-d", "--no-leading-addr", image], image.parent)
    listing = re.sub(
        r"(s_getpc_b64.*\n(?:.*s_delay.*\n)?\s+s_add_u32 \S+ \S+).*\n(.*s_addc_u32 \S+ \S+)", r"\1\n\2", listing
    )
    found = re.findall(r"^<(_Z\d+step\w+)\S*>:\n((?:.*\n)*?\s+s_setpc_b64)", listing, re.MULTILINE)
    return {name: [line.split("//")[0].strip() for line in text.splitlines()] for name, text in found}


def same_code(links: Links) -> None:
    for gpu in workload.AMD_GPUS.split(","):
        both = images(links, gpu)
        whole, in_parts = map(functions, both)
        same = sum(in_parts.get(name) == code for name, code in whole.items())
        verdict(f"{gpu}: the same instructions", f"{same} of {len(whole)} functions", same == 32)
        listing = json.loads(output_of([fatlink(), "inspect", "--json", "-k", *both], links.folder))
        theirs, ours = (file["images"][0]["kernels"][0] for file in listing["files"])
        figures = ["registers", "accumulation_registers", "scalar_registers", "shared_memory"]
        shown = ", ".join(f"{figure} {ours[figure]} ({theirs[figure]})" for figure in [*figures, "stack"])
        verdict(f"{gpu}: the kernel needs no more", shown, all((ours[it] or 0) <= (theirs[it] or 0) for it in figures))


def tables() -> None:
    for shared_memory in (False, True):
        links = Links(shapes.table(shared_memory=shared_memory))
        measure("32 functions in a table" + ", with shared memory" * shared_memory, links, 20)
        same_code(links)
        links = Links(shapes.table(gpus="gfx90a", shared_memory=shared_memory))
        llvm, cold = race([links.llvm(), links.cold()], links.folder, RUNS).values()
        verdict("for one GPU, a cold link at least 1.5x", f"{llvm / cold:.2f}x", llvm / cold >= 1.5)


def switch() -> None:
    links = Links(shapes.switch())
    measure("32 functions that one kernel calls by name", links, 6)
    same_code(links)


def scale() -> None:
    sizes = [Links(shapes.table(count, "gfx90a")) for count in (32, 320)]
    few, many = (race([links.relink()], links.folder, 3 * RUNS).popitem()[1] for links in sizes)
    verdict("with ten times the functions a relink takes at most 3x", f"{many / few:.2f}x", many <= 3 * few)


def unused_table() -> None:
    links = Links(shapes.unused_table())
    links.describe("an unused table of 25 MB")
    whole = Contender("fatlink, whole, empty cache", links.ours(), "rm -rf scratch", links.settings("scratch"))
    whole.env = {**(whole.env or {}), "FATLINK_INCREMENTAL": "0"}
    contenders = [whole, links.cold()]
    for index, contender in enumerate(contenders):
        contender.command = ["/usr/bin/time", "-f%M", f"-omemory{index}", *contender.command]
    seconds = list(race(contenders, links.folder, RUNS).values())
    memory = [int((links.folder / f"memory{index}").read_text()) / 1024 for index in range(2)]
    for what, (theirs, ours) in {"seconds": seconds, "MiB in the largest process": memory}.items():
        verdict("within twice a whole link's", f"{ours:.1f} ({theirs:.1f}) {what}", ours <= 2 * theirs)


def processor_seconds(contender: Contender, folder: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    race([contender], folder, 1)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def work() -> None:
    links = Links(realistic.hip())
    whole, cold = (processor_seconds(contender, links.folder) for contender in (links.llvm(), links.cold()))
    verdict("template-heavy HIP takes at most 1.4x a whole link's work", f"{cold / whole:.2f}x", cold <= 1.4 * whole)


def realistic_programs() -> None:
    programs = [("HIP", realistic.hip, "clang-22", 4.5), ("OpenMP", realistic.openmp, "clang-19", 13)]
    for title, build, driver, goal in programs:
        for debug, limit in [(False, 1.2), (True, 1.5)]:
            links = Links(build(debug=debug), driver)
            if debug:
                output_of(links.llvm().command, links.folder)
            else:
                measure(f"realistic {title}", links, goal)
            for gpu, _ in links.parts:
                whole, in_parts = (os.path.getsize(image) for image in images(links, gpu))
                claim = f"{title} for {gpu}{' with -g' * debug}: the image is at most {limit}x"
                verdict(claim, f"{in_parts / whole:.2f}x", in_parts <= limit * whole)


if __name__ == "__main__":
    sections: list[Callable[[], None]] = [
        kernels,
        helpers,
        tables,
        switch,
        scale,
        unused_table,
        work,
        realistic_programs,
    ]
    by_name = {section.__name__: section for section in sections}
    if not set(sys.argv[1:]) <= set(by_name):
        sys.exit(f"{__doc__}\nThe sections are {', '.join(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
