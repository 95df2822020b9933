"""Cold links, relinks after a host-only edit, and links with no device code, beside LLVM 22's wrapper.

Also draws docs/contributing/relink.svg.
"""

import os
import subprocess
from pathlib import Path

import workload
from harness import LLVM, ROOT, Contender, Word, fatlink, race, shims, verdict, work_folder

RUNS = int(os.environ.get("BENCH_RUNS", "3"))


def device_links() -> dict[str, float]:
    program = workload.build()
    cache = {"FATLINK_CACHE_DIR": str(program.folder / "cache")}
    ours: list[Word] = ["-B", shims(), "-o", "ours"]
    print("32 units, 128 kernels, 3 AMD GPUs")
    times = race(
        [
            Contender("LLVM 22", program.link("-o", "theirs", swap="main")),
            Contender("LLVM 22, --offload-jobs=2", program.link("--offload-jobs=2", "-o", "theirs")),
            Contender("fatlink, cache off", program.link(*ours), env={"FATLINK_CACHE": "off"}),
            Contender("fatlink, filling the cache", program.link(*ours), "rm -rf cache", cache),
            Contender("fatlink, after a host-only edit", program.link(*ours, swap="main"), env=cache),
        ],
        program.folder,
        RUNS,
    )
    registered = subprocess.run(["./ours"], cwd=program.folder, check=True, capture_output=True, text=True).stdout
    assert registered.count("__hipRegisterFunction") == 128 and "hello again" in registered

    llvm, parallel, off, cold, warm = times.values()
    verdict("cold link at least 1.1x LLVM's default", f"{llvm / cold:.2f}x", llvm / cold >= 1.1)
    verdict("cold link no slower than --offload-jobs=2", f"{parallel / cold:.2f}x", cold <= parallel)
    verdict("filling the cache costs at most 3%", f"{cold / off - 1:+.1%}", cold <= off * 1.03)
    verdict("relink after a host-only edit at least 100x", f"{llvm / warm:.0f}x", llvm / warm >= 100)
    return times


def plain_links() -> None:
    folder = work_folder("plain")
    (folder / "main.cpp").write_text('#include <iostream>\nint main() { std::cout << "hello\\n"; }\n')
    subprocess.run(["clang++-22", "-c", "main.cpp"], cwd=folder, check=True)
    (folder / "record").write_text('#!/bin/sh\nprintf "%s\\n" "$@" >line\n')
    (folder / "record").chmod(0o755)
    for title, flags in [("C++ program", []), ("static C++ program", ["-static"])]:
        subprocess.run(["clang++-22", f"--ld-path={folder / 'record'}", *flags, "main.o"], cwd=folder, check=True)
        line = (folder / "line").read_text().splitlines()
        print(f"no device code, {title}")
        lld = LLVM / "ld.lld"
        contenders = [Contender("ld.lld", [lld, *line]), Contender("fatlink", [fatlink(), "link", f"--linker={lld}", "--", *line])]
        alone, wrapped = race(contenders, folder, 60).values()
        verdict("at most 5 ms more than the host linker", f"{(wrapped - alone) * 1000:+.1f} ms", wrapped - alone <= 0.005)


def draw(times: dict[str, float], path: Path) -> None:
    left, width, row = 230, 400, 30
    height = row * len(times) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 70}" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">Link time: 128 kernels, 3 AMD GPUs, {os.cpu_count()} cores</text>',
    ]
    for index, (name, seconds) in enumerate(times.items()):
        top, length = 36 + index * row, max(1.0, width * seconds / max(times.values()))
        colour = "#1f77b4" if name.startswith("fatlink") else "#999999"
        parts += [
            f'<text x="{left - 10}" y="{top + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{top}" width="{length:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{left + length + 6:.1f}" y="{top + 15}">{seconds:.2f} s</text>',
        ]
    path.write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    plain_links()
    draw(device_links(), ROOT / "docs/contributing/relink.svg")
