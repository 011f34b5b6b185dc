"""Builds csrc/cuda for the host, behind the real bindings, so that CPU tensors can run on it."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pybind11
import torch
from filelock import FileLock

from stein_ext._backends.native import Native

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
FOLDER = Path(os.environ.get("EMULATOR_BUILD_DIR", HERE.parents[1] / "build" / "emulator"))
COMPILER = os.environ.get("CXX", "g++")


def unavailable():
    return None if sys.platform == "linux" and shutil.which(COMPILER) else "the emulator needs Linux and g++"


def _build(name, mutated_sources=None):
    """`mutated_sources` maps the name of a .cu file to another copy of csrc to compile it from."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    flags = "-std=c++17 -O1 -fPIC -fvisibility=hidden -fno-strict-aliasing -Wall -Wextra -U_FORTIFY_SOURCE"
    flags += f" -DSTEIN_TARGET=cuda -DSTEIN_EMULATED {os.environ.get('STEIN_EXT_CXXFLAGS', '')}"
    headers = shlex.join(
        [f"-I{HERE}", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]]
    )
    lines = [
        f"rule compile\n  command = {COMPILER} {flags} {headers} -I$root -MD -MF $out.d -x c++ -c $source -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {COMPILER} {flags} -shared $in -o $out",
    ]
    objects = []
    for source in [*sorted(CSRC.glob("cuda/*.cu")), CSRC / "bindings.cpp", HERE / "fibers.cpp"]:
        root = (mutated_sources or {}).get(source.name, CSRC)
        objects.append(f"{source.stem}.o" if root == CSRC else f"{name}_{source.stem}.o")
        path = source if root == CSRC else root / source.relative_to(CSRC)
        lines += [f"build {objects[-1]}: compile", f"  root = {shlex.quote(str(root))}"]
        lines += [f"  source = {shlex.quote(str(path))}"]
    lines += [f"build {name}.so: link {' '.join(objects)}", ""]
    # A preloaded sanitizer is meant for the tests, not for the compiler.
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    command = [sys.executable, "-m", "ninja", "-C", FOLDER, "-f", f"{name}.ninja", "-j", str(os.cpu_count())]
    with FileLock(FOLDER / "lock"):  # several runs of the tests may share the folder
        (FOLDER / f"{name}.ninja").write_text("\n".join(lines))
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    spec = importlib.util.spec_from_file_location(f"{name}._stein_ext_native", FOLDER / f"{name}.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return Native(module, module.cuda_backend(), torch.device("cpu"))


@cache
def kernels():
    return _build("emulated")


def mutant(name, unit, file, old, new):
    """The kernels, with `old` replaced by `new` in `file` where `unit` is compiled."""
    root = FOLDER / name
    shutil.copytree(CSRC, root, dirs_exist_ok=True)
    source = (CSRC / file).read_text()
    assert source.count(old) == 1
    (root / file).write_text(source.replace(old, new))
    shutil.copystat(CSRC / file, root / file)
    return _build(name, {unit: root})
