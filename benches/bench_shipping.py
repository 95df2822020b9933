"""`split` beside one `prune`, and pruning a container image beside decompressing and compressing its layer with pigz.

The layer holds cuBLAS, or the folder that BENCH_LAYER names, such as a PyTorch environment.
"""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from harness import DEPS, ROOT, Contender, Word, fatlink, race, verdict, work_folder

FOLDER = work_folder("shipping")
VARIANTS = ["turing=t4", "ampere=a100,8.6", "ada=ada", "hopper=h100", "blackwell=b200,rtx5090"]


def quietly(*words: Word) -> list[Word]:
    """fatlink, without its report."""
    return ["sh", "-c", '"$@" 2>report', "-", fatlink(), *words]


def size_of(name: str) -> int:
    return sum(file.stat().st_size for file in (FOLDER / name).rglob("*") if file.is_file())


def make_image(name: str, layer: str) -> None:
    subprocess.run(["rm", "-rf", name], cwd=FOLDER, check=True)
    subprocess.run([ROOT / "fixtures/packages/make-layout", name, f"amd64:{layer}"], cwd=FOLDER, check=True)


def splitting() -> None:
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "bitsandbytes==0.51.0"], cwd=FOLDER, check=True
    )
    [wheel] = FOLDER.glob("bitsandbytes-*.whl")
    variants = [f"--variant={variant}" for variant in VARIANTS]
    contenders = [
        Contender("prune --gpu h100", quietly("prune", wheel, "--gpu", "h100", "-o", "one.whl")),
        Contender("split into five", quietly("split", wheel, *variants, "-d", "five")),
    ]
    one, five = race(contenders, FOLDER, runs=5).values()
    verdict("five wheels take under three times as long as one", f"{five / one:.2f}x", five < 3 * one)
    [hopper] = FOLDER.glob("five/*hopper*")
    verdict("Hopper's wheel has at most 10 MB", f"{hopper.stat().st_size / 1e6:.1f} MB", hopper.stat().st_size <= 10e6)


def large_layer() -> None:
    content = Path(os.environ.get("BENCH_LAYER", DEPS / "cublas"))
    subprocess.run(["sh", "-c", 'tar -C "$0" -cf - . | pigz >layer.tar.gz', content], cwd=FOLDER, check=True)
    make_image("image", "layer.tar.gz")
    contenders = [
        Contender("pigz -d | pigz", ["sh", "-c", "pigz -dc layer.tar.gz | pigz >again.tar.gz"]),
        Contender("prune --gpu h100", quietly("prune", "image", "--gpu", "h100", "-o", "small"), "rm -rf small"),
    ]
    theirs, ours = race(contenders, FOLDER, runs=1).values()
    verdict("at most twice the time of packing the layer again", f"{ours / theirs:.2f}x", ours <= 2 * theirs)
    print(f"  the image went from {size_of('image') / 1e6:.0f} to {size_of('small') / 1e6:.0f} MB")


def many_files() -> None:
    """One file in a hundred is device code for another GPU, so the layer is written anew."""
    contenders = []
    for count in [30_000, 300_000]:
        with tarfile.open(FOLDER / "many.tar.gz", "w:gz", compresslevel=1) as layer:
            for number in range(count):
                target = 90 if number == 0 else 100
                content = f".version 8.8\n.target sm_{target}\n.entry k{number}() {{ ret; }}\n".encode()
                entry = tarfile.TarInfo(f"{number // 100}/{number}.{'txt' if number % 100 else 'ptx'}")
                entry.size = len(content)
                layer.addfile(entry, io.BytesIO(content))
        make_image(f"files-{count}", "many.tar.gz")
        command = quietly("prune", f"files-{count}", "--gpu", "h100", "--drop-files", "-o", "fewer")
        contenders.append(Contender(f"{count} files", command, "rm -rf fewer"))
    few, many = race(contenders, FOLDER, runs=3).values()
    verdict("ten times the files take about ten times as long", f"{many / few:.1f}x", many <= 13 * few)


if __name__ == "__main__":
    subprocess.run([ROOT / "scripts/fetch-large-libraries"], check=True)
    splitting()
    large_layer()
    many_files()
