"""Relinks on the lines that projects already have, beside LLVM 22, and the cost of what fatlink adds to them."""

import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import workload
from harness import LLVM, ROOT, Contender, Word, race, shims, verdict, work_folder

RUNS = int(os.environ.get("BENCH_RUNS", "3"))
GPUS = f"--offload-arch={workload.AMD_GPUS}"
HIP: list[Word] = ["clang-22", "-x", "hip", "-nogpulib", "-nogpuinc", "-include", ROOT / "fixtures/include/gpu.h"]
LINK: list[Word] = ["clang++-22", "-fgpu-rdc", "--hip-link", "-no-hip-rt", "-Qunused-arguments", GPUS]


def build(name: str, flags: list[str]) -> tuple[Path, list[str]]:
    """The link workload, and beside it main.edit.o from a main.cpp with another greeting."""
    folder = work_folder(name)
    (folder / "stencil.h").write_text(workload.STENCIL)
    sources = {"limiter": workload.LIMITER} | {f"unit{index}": workload.unit_source(index) for index in range(32)}

    def compile_unit(unit: str, text: str, output: str) -> None:
        if not (folder / output).exists():
            (folder / f"{unit}.cpp").write_text(text)
            command = [*HIP, "-fgpu-rdc", GPUS, *flags, "-DOFFSET=0", "-c", f"{unit}.cpp", "-o", output]
            subprocess.run(command, cwd=folder, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda unit: compile_unit(unit, sources[unit], f"{unit}.o"), sources))
    for greeting, output in [("hello", "main.o"), ("hello again", "main.edit.o")]:
        compile_unit("main", workload.MAIN.replace("GREETING", f'"{greeting}"'), output)
    subprocess.run(["clang-22", "-O1", "-fPIC", "-c", ROOT / "fixtures/recorder/recorder.c"], cwd=folder, check=True)
    return folder, [*(f"{unit}.o" for unit in sources), "recorder.o"]


def host_edit(title: str, name: str, flags: list[str], goal: int) -> tuple[Path, Contender]:
    """Each timed relink follows a link of the unedited program, with a cache that has seen nothing else."""
    folder, objects = build(name, flags)
    cache = {"FATLINK_CACHE_DIR": str(folder / "cache")}
    ours = [*LINK, *flags, "-B", shims(), *objects, "-o", "ours"]
    subprocess.run("rm -rf cache saved", shell=True, cwd=folder, check=True)
    subprocess.run([*ours, "main.o"], cwd=folder, env=os.environ | cache, check=True)
    subprocess.run(["cp", "-a", "cache", "saved"], cwd=folder, check=True)
    print(title)
    relink = Contender(
        "fatlink, after a host-only edit", [*ours, "main.edit.o"], "rm -r cache; cp -a saved cache", cache
    )
    peer = Contender("LLVM 22", [*LINK, *flags, *objects, "main.edit.o", "-o", "theirs"])
    theirs, mine = race([peer, relink], folder, RUNS).values()
    printed = subprocess.run(["./ours"], cwd=folder, check=True, capture_output=True, text=True).stdout
    assert printed.count("__hipRegisterFunction") == 128 and "hello again" in printed
    verdict(f"relink at least {goal}x", f"{theirs / mine:.0f}x", theirs / mine >= goal)
    return folder, relink


def audit(folder: Path, relink: Contender) -> None:
    shares = []
    for _ in range(21):
        env = os.environ | (relink.env or {}) | {"FATLINK_TRACE": "trace.json"}
        subprocess.run(relink.command, cwd=folder, env=env, check=True)
        events = json.loads((folder / "trace.json").read_text())["traceEvents"]
        stages = {event["name"]: event["dur"] for event in events if event.get("cat") == "stage"}
        shares.append(stages["confirm"] / sum(stages.values()))
    share = statistics.median(shares)
    verdict("the audit is under 5% of fatlink's time in a cached relink", f"{share:.1%}", share < 0.05)


def plain_compile() -> None:
    """One call of `lld` is also timed alone, since the compilation around it varies by more than the goal."""
    folder = work_folder("no-rdc")
    (folder / "k.hip").write_text("__global__ void k(int *p) { *p = 1; }\n")
    command = [*HIP, "--no-offload-new-driver", "-fuse-cuid=none", "-O2", GPUS, "-c", "k.hip"]
    print("a compile without RDC, 3 GPUs")
    contenders = [
        Contender("LLVM 22", [*command, "-o", "theirs.o"]),
        Contender("with -B", [*command, "-B", shims(), "-o", "ours.o"]),
    ]
    alone, ours = race(contenders, folder, 40).values()
    assert (folder / "ours.o").read_bytes() == (folder / "theirs.o").read_bytes()
    verdict("at most 5 ms more for each GPU", f"{(ours - alone) / 3 * 1000:+.1f} ms", (ours - alone) / 3 <= 0.005)
    subprocess.run([*command, "-save-temps"], cwd=folder, check=True)
    line: list[Word] = [
        "-flavor",
        "gnu",
        "-m",
        "elf64_amdgpu",
        "-shared",
        "-o",
        "k.out",
        next(folder.glob("k-*gfx90a.o")),
    ]
    path = {"PATH": str(LLVM)}
    alone, ours = race(
        [Contender("lld", [LLVM / "lld", *line]), Contender("DIR/lld", [shims() / "lld", *line], env=path)], folder, 60
    ).values()
    verdict("the call of lld alone, at most 5 ms more", f"{(ours - alone) * 1000:+.1f} ms", ours - alone <= 0.005)


if __name__ == "__main__":
    host_edit("HIP's usual line, old driver", "stock-line", ["-O2", "--no-offload-new-driver"], 20)
    audit(*host_edit("-g, new driver", "debug", ["-O2", "-g", "--offload-new-driver", "-fuse-ld=lld"], 50))
    plain_compile()
