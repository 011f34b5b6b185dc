"""What the build leaves behind: a module that uses torch's threads alone, or the reason why there is none."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
import torch
from cases import ROOT

import stein_ext as se

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@on_linux
def test_the_module_brings_no_openmp_runtime_of_its_own():
    module = pytest.importorskip("_stein_ext_native")
    assert not re.search(rb"lib[gi]?omp\d*(-\w+)?\.so", Path(module.__file__).read_bytes())


@on_linux
def test_the_kernels_run_on_all_of_torchs_threads_and_no_others(threads):
    def nanoseconds():
        tasks = [int(name) for name in os.listdir("/proc/self/task")]
        return {task: time.clock_gettime_ns(~task << 3 | 6) for task in tasks}  # Linux's clock of a thread's own time

    threads(3)
    x = torch.randn(20_000, 50).sin()  # which starts torch's threads
    before = nanoseconds()
    se.ksd(x, -x, se.IMQ(7.0), backend="native")
    spent = {task: now - before.get(task, 0) for task, now in nanoseconds().items()}
    workers = {task for task, each in spent.items() if each > sum(spent.values()) / 12}
    assert len(workers) == 3
    assert workers <= set(before)


@pytest.mark.exhaustive
def test_a_failed_build_gives_the_compilers_reason(tmp_path):
    pytest.importorskip("setuptools", "77")
    source, site = tmp_path / "source", tmp_path / "site"
    for name in "stein_ext", "csrc":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    for unit in "bindings.cpp", "cpu/compact.cpp", "cpu/target.cpp":
        (source / "csrc" / unit).write_text("#include <absent_header>\n")
    clean = {name: value for name, value in os.environ.items() if not name.startswith("STEIN_EXT")}
    install = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-deps", "--target"]
    subprocess.run([*install, site, source], env=clean | {"CUDA_HOME": str(tmp_path)}, check=True, capture_output=True)
    assert not list(site.glob("_stein_ext_native*"))

    (site / "_stein_ext_native.py").write_text("raise ImportError")  # hides the build that these tests run on
    program = "import stein_ext as se, stein_ext.cli; se.cli.main(['info']); print(se.ksd([0.0], [0.0], se.RBF(0.5)))"
    done = subprocess.run([sys.executable, "-c", program], cwd=site, capture_output=True, text=True, check=True)
    assert "absent_header" in done.stdout
    assert "tensor(2." in done.stdout
    assert re.search("BackendWarning.*failed to build.*absent_header", done.stderr)

    (stale := source / f"_stein_ext_native{sysconfig.get_config_var('EXT_SUFFIX')}").touch()
    editable = [sys.executable, "-c", "import setuptools.build_meta as backend; backend.build_editable('wheel')"]
    subprocess.run(editable, cwd=source, env=clean | {"CUDA_HOME": str(tmp_path)}, check=True, capture_output=True)
    assert not stale.exists()


def test_an_architecture_that_nvcc_does_not_list_gets_the_nearest(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("setuptools", "77"), "setup", lambda **_: None)
    (tmp_path / "libcudart_static.a").touch()
    (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
    answers = f"--dryrun) echo -L{tmp_path};; --version) echo release 12.8;; *) echo sm_90 sm_100 sm_101 sm_120;;"
    nvcc.write_text(f"#!/bin/sh\ncase $1 in {answers} esac\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0;11.0;12.1")
    codes = [flag.rpartition("=")[2] for flag in runpy.run_path(str(ROOT / "setup.py"))["Toolkit"].find().flags()]
    assert codes == ["sm_90", "sm_101", "sm_120", "compute_101", "compute_120"]
