"""A link on a new machine, with an empty local cache and a filled remote one, beside LLVM's wrapper."""

import contextlib
import filecmp
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import workload
from bench_incremental import RUNS, Links, output_of
from harness import DEPS, Contender, race, verdict, work_folder


@contextlib.contextmanager
def nginx(folder: Path) -> Iterator[str]:
    """Serves an empty folder on the loopback address, and gives its URL."""
    shutil.rmtree(folder)
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    temporaries = "".join(f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"listen 127.0.0.1:{port}; root served; dav_methods PUT; create_full_put_path on; client_max_body_size 1g;"
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; log_not_found off; {temporaries} server {{ {server} }} }}"
    )
    with subprocess.Popen([DEPS / "nginx/usr/sbin/nginx", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            while not (folder / "nginx.pid").exists() and process.poll() is None:
                time.sleep(0.01)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def main() -> None:
    links = Links(workload.build())
    links.describe("32 files with 4 kernels each")
    with nginx(work_folder("nginx")) as url:
        reading = {**links.settings("scratch"), "FATLINK_CACHE_URL": url}
        shutil.rmtree(links.folder / "scratch", ignore_errors=True)
        output_of(links.ours(output="uploaded"), links.folder, {**reading, "FATLINK_CACHE_UPLOAD": "1"})
        download = Contender("fatlink --incremental, remote cache", links.ours(), "rm -rf scratch", reading)
        llvm, remote = race([links.llvm(), download], links.folder, RUNS).values()
    verdict("from the remote cache, a link at least 20x", f"{llvm / remote:.1f}x", llvm / remote >= 20)
    is_same = filecmp.cmp(links.folder / "uploaded", links.folder / "in-parts", shallow=False)
    verdict("the program has the bytes of the one that was compiled", "yes" if is_same else "no", is_same)


if __name__ == "__main__":
    main()
