"""Incremental links beside LLVM's wrapper: bench_incremental.py [scale] [code]. The default is all."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import workload
from harness import DEPS, LLVM, Contender, Word, fatlink, race, shims, verdict
from workload import Workload

RUNS = int(os.environ.get("BENCH_RUNS", "3"))
# In a kernel descriptor: the distance to the code, which depends on the layout.
ENTRY_OFFSET = slice(16, 24)


def output_of(command: list[Word], folder: Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=folder, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed in {folder}:\n{done.stderr}")
    return done.stdout + done.stderr


class Links:
    """The ways to link one program. `before-edit` is a cache that holds its parts, and is kept between runs."""

    def __init__(self, program: Workload, driver: str = "clang-22") -> None:
        self.program, self.driver, self.folder = program, driver, program.folder
        explanation = output_of(self.ours("-Wl,--fatlink-explain"), self.folder, self.settings("before-edit"))
        self.parts = re.findall(r"(\S+) is linked (in \d+ parts?|whole.*)", explanation)

    def ours(self, *extra: Word, swap: str = "", output: str = "in-parts") -> list[Word]:
        return [self.driver, *self.program.link("-B", shims(), "-o", output, *extra, swap=swap)[1:]]

    def settings(self, cache: str) -> dict[str, str]:
        return {"FATLINK_INCREMENTAL": "1", "FATLINK_CACHE_DIR": str(self.folder / cache)}

    def llvm(self) -> Contender:
        return Contender("LLVM's wrapper", [self.driver, *self.program.link("-o", "whole")[1:]])

    def cold(self) -> Contender:
        return Contender("fatlink --incremental, empty cache", self.ours(), "rm -rf scratch", self.settings("scratch"))

    def relink(self) -> Contender:
        command = self.ours(swap="unit0", output="edited")
        forget_edit = "rm -rf scratch; cp -al before-edit scratch"
        return Contender("fatlink --incremental, one unit edited", command, forget_edit, self.settings("scratch"))

    def describe(self, title: str) -> None:
        print(f"{title}: {', '.join(' '.join(found) for found in self.parts)}", flush=True)


def scale() -> None:
    seconds: list[float] = []
    for units, links in [(units, Links(workload.build(units))) for units in (32, 320)]:
        links.describe(f"{units} units")
        seconds += race([links.relink()], links.folder, RUNS).values()
    few, many = seconds
    verdict("with ten times the units a relink takes at most 3x", f"{many / few:.2f}x", many <= 3 * few)


def amd_kernels(image: Path) -> dict[str, object]:
    """Each kernel's machine code, descriptor and metadata."""
    command: list[Word] = [LLVM / "llvm-readobj", "--elf-output-style=JSON", "--sections", "--symbols", image]
    listing, content = json.loads(output_of(command, image.parent))[0], image.read_bytes()
    symbols = {entry["Symbol"]["Name"]["Name"]: entry["Symbol"] for entry in listing["Symbols"]}

    def bytes_of(name: str) -> bytearray:
        symbol = symbols[name]
        section = listing["Sections"][symbol["Section"]["Value"]]["Section"]
        start = symbol["Value"] - section["Address"] + section["Offset"]
        return bytearray(content[start : start + symbol["Size"]])

    kernels: dict[str, object] = {}
    notes = output_of([LLVM / "llvm-readelf", "--notes", image], image.parent)
    for metadata in re.findall(r"^  - \..*\n(?:    .*\n)+", notes, re.MULTILINE):
        (name,) = re.findall(r"^    \.name: +(\S+)", metadata, re.MULTILINE)
        descriptor = bytes_of(f"{name}.kd")
        del descriptor[ENTRY_OFFSET]
        kernels[name] = (bytes_of(name), descriptor, metadata)
    return kernels


def nvidia_kernels(image: Path) -> dict[str, object]:
    """Each kernel's registers and stack."""
    usage = output_of([DEPS / "cuda12/bin/cuobjdump", "--dump-resource-usage", image], image.parent)
    return dict(re.findall(r"Function (_Z5sweep\S+):\s+(REG:\d+ STACK:\d+)", usage))


def compare(gpus: str, kernels_of: Callable[[Path], dict[str, object]], claim: str) -> None:
    links = Links(workload.build(32, gpus))
    # With --offload-link, clang does not pass --cuda-path on to the device link.
    with_cuda = {"PATH": f"{DEPS / 'cuda12/bin'}{os.pathsep}{os.environ['PATH']}"}
    output_of(links.llvm().command, links.folder, with_cuda)
    for gpu in gpus.split(","):
        for name in ("whole", "in-parts"):
            output_of([fatlink(), "extract", name, "--target", gpu, "-o", f"{name}.{gpu}"], links.folder)
        whole, in_parts = (kernels_of(links.folder / f"{name}.{gpu}") for name in ("whole", "in-parts"))
        same = sum(in_parts.get(name) == kernel for name, kernel in whole.items())
        figure = f"{same} of {len(whole)} kernels, linked {dict(links.parts)[gpu]}"
        verdict(f"{gpu}: {claim} as from LLVM's whole-program link", figure, same == len(in_parts) == 128)


def code() -> None:
    compare(workload.AMD_GPUS, amd_kernels, "the same instructions and metadata")
    compare("sm_80", nvidia_kernels, "the same registers and stack")


if __name__ == "__main__":
    sections = {"scale": scale, "code": code}
    if not set(sys.argv[1:]) <= set(sections):
        sys.exit(__doc__)
    for section in sys.argv[1:] or sections:
        sections[section]()
