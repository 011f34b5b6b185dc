"""The loads that feed the tensor cores, loop by loop: python benchmarks/sass.py [UNIT] [CSRC]. It needs no GPU.

It compiles a unit of csrc/cuda for an H100 with nvcc, and reads it with nvdisasm. A loop's counts leave out its inner
loops, which are indented under it. LDG is a load from global memory, LDGSTS a copy from there to shared memory, under a
predicate, LDS a load from shared memory, and LDL one of a spilled register.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

COUNTED = "HMMA", "LDG", "LDGSTS", "LDS", "LDL"


def kernels(unit: str, root: Path) -> dict[str, list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-std=c++17", "-DSTEIN_TARGET=cuda", f"-I{root}", "-arch=sm_90", "-cubin"]
        subprocess.run(["nvcc", *flags, root / "cuda" / unit, "-o", f"{folder}/unit"], check=True)
        listing = subprocess.check_output(["nvdisasm", "-c", f"{folder}/unit"], text=True)
    _, *parts = re.split(r"\n\.text\.(.*):\n", listing)
    plain = subprocess.check_output(["c++filt", *parts[::2]], text=True).splitlines()
    names = (re.sub(r"void |stein::cuda::|\(anonymous namespace\)::", "", name).split("(")[0] for name in plain)
    return {name: body.splitlines() for name, body in zip(names, parts[1::2], strict=True)}


def loops(lines: list[str]) -> list[range]:
    """From a label to the last branch back to it, the outer ones first."""
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.startswith(".L")}
    branches = ((index, re.search(r"@.* BRA .*`\((.*)\)", line)) for index, line in enumerate(lines))
    ends = {labels[found[1]]: index for index, found in branches if found and labels.get(found[1], index) < index}
    return [range(start, end) for start, end in sorted(ends.items())]


def counts(lines: list[str], loop: range, others: list[range]) -> Counter[str]:
    inner = [each for each in others if each.start > loop.start and each.start in loop]
    own = (lines[index] for index in loop if not any(index in each for each in inner))
    return Counter(found[1] for line in own if (found := re.search(rf"\b({'|'.join(COUNTED)})\b", line)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("unit", nargs="?", default="pullback_products.cu")
    parser.add_argument("csrc", nargs="?", default=Path(__file__).parents[1] / "csrc", type=Path)
    for name, lines in kernels(*vars(parser.parse_args()).values()).items():
        multiplying = [loop for loop in loops(lines) if any("HMMA" in lines[index] for index in loop)]
        if multiplying:
            print(name)
        for loop in multiplying:
            depth, found = sum(loop.start in each for each in multiplying), counts(lines, loop, multiplying)
            print("  " * depth + ", ".join(f"{found[kind]} {kind}" for kind in COUNTED if found[kind]))
