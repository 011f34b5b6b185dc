"""Time and peak memory beside plain PyTorch and the installed peers: python benchmarks/peers.py [PLOT [SECONDS]].

Each runs in a process of its own, and must agree with our float64 value. SECONDS caps a call. It needs Linux.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders import CONTENDERS, problem

import stein_ext as se

SIZES, DIMENSIONS = [2500, 10_000, 40_000, 160_000], [2, 10, 50]
CALL_SECONDS = float(sys.argv[2]) if sys.argv[2:] else 20
PROCESS_SECONDS, MEMORY_BYTES = 7.5 * CALL_SECONDS, 8e9
Results = dict[tuple[str, int], dict[int, dict]]  # by contender and d, then by n


def run(name: str, d: int) -> tuple[dict[int, dict], str]:
    """The results, and what ended them early."""
    # Through a shell: a direct child would start from this process's own peak memory.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, Path(__file__).with_name("contenders.py"), name]
    with tempfile.TemporaryFile("w+") as log:
        arguments = json.dumps([d, SIZES, CALL_SECONDS])
        child = subprocess.Popen([*command, arguments], stdout=log, stderr=log, start_new_session=True)
        start, free, cause = time.monotonic(), available_memory(), ""
        try:
            while child.poll() is None and not cause:
                time.sleep(0.05)
                cause = "time" if time.monotonic() - start > PROCESS_SECONDS else ""
                cause = "memory" if free - available_memory() > MEMORY_BYTES else cause
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        lines = log.read().splitlines()
    if child.wait() and not cause:
        cause = "memory" if any("memory" in line.lower() for line in lines[-3:]) else "failed"
        print(f"{name} at d={d}:", *lines[-1:], file=sys.stderr)
    rows = [json.loads(line.removeprefix("result")) for line in lines if line.startswith("result ")]
    return {row["n"]: row for row in rows}, cause or "time"


def available_memory() -> int:
    return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])


def check(name: str, d: int, row: dict) -> None:
    x, s, h = problem(row["n"], d)
    kernel = se.IMQ(h) if name == "stein_thinning" else se.RBF(h)
    expected = se.ksd_squared(x.astype(float), s.astype(float), kernel, statistic="v", progress=False).item()
    if any(abs(value - expected) > 1e-3 * expected for value in row["values"]):
        raise SystemExit(f"{name} gives {row['values']} at n={row['n']}, d={d}, but we give {expected}")


def draw(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(2, len(DIMENSIONS), sharex=True, sharey="row")
    for (name, d), rows in results.items():
        for panel, key in zip(panels[:, DIMENSIONS.index(d)], ("seconds", "megabytes"), strict=True):
            values = [row[key] if key == "seconds" else max(1, row[key]) for row in rows.values()]
            style = {"color": f"C{list(CONTENDERS).index(name)}", "linewidth": 3 if name.startswith("stein_ext") else 1}
            panel.loglog(
                list(rows),
                values,
                "o-",
                label=name.replace("torch_", "torch, ").replace("_sketch", ", to 1%"),
                markersize=4,
                **style,
            )
    for (top, bottom), d in zip(panels.T, DIMENSIONS, strict=True):
        top.set_title(f"d = {d}")
        bottom.set_xlabel("n")
    panels[0, 0].set_ylabel("seconds")
    panels[1, 0].set_ylabel("extra peak memory, MB (at least 1)")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    results: Results = {}
    print(f"{'':22}" + "".join(f"{f'n = {n}':>22}" for n in SIZES))
    for d in DIMENSIONS:
        for name in CONTENDERS:
            if not name.startswith(("torch", "stein_ext")) and importlib.util.find_spec(name) is None:
                continue
            rows, cause = run(name, d)
            for row in list(rows.values())[:2]:
                check(name, d, row)
            results[name, d] = rows
            cells = [f"{row['seconds']:.4g} s {row['megabytes']:6.0f} MB" for row in rows.values()]
            print(f"d={d:<3} {name:16}" + "".join(f"{cell:>22}" for cell in [*cells, cause][: len(SIZES)]), flush=True)
    if sys.argv[1:]:
        draw(results, sys.argv[1])
