"""Too little memory, a full disk, and nobody listening."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import stein_ext as se
from stein_ext import cli
from stein_ext._util import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and /dev/full")
COMMAND = [sys.executable, "-m", "stein_ext"]


@pytest.fixture(autouse=True)
def _with_a_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(se.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(2000, 2))
    np.savez("run.npz", x=x, score=-x)


@pytest.mark.exhaustive
def test_a_limit_on_the_process_is_heeded_before_allocating():
    program = """
import resource, sys, torch
from stein_ext import cli
torch.ones(10**6).sum()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
sys.exit(cli.main(["test", "run.npz", "--resamples", "40000000"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "more than what the process's memory limit leaves" in done.stderr


@pytest.mark.parametrize(
    ("line", "limit", "use"),
    [("0::/a/b", "a/memory.max", "anon"), ("4:memory:/a/b", "memory/memory.limit_in_bytes", "total_rss")],
)
def test_a_containers_limit_is_heeded(tmp_path, monkeypatch, line, limit, use):
    (path := tmp_path / limit).parent.mkdir()
    path.write_text("400000000\n")
    path.with_name("memory.stat").write_text(f"{use} 300000000\n")
    (tmp_path / "cgroup").write_text(line)
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    x = torch.randn(8000, 2)
    with pytest.raises(ValueError, match=r"container's memory limit leaves \(0.10 GB"):
        se.stein_gram(x, -x)
    with pytest.raises(ValueError, match=r"check needs .* container's memory limit"):
        se.check(x := torch.randn(4, 1000, 300), -x)


@pytest.mark.parametrize(
    "fail", [lambda *_, **__: torch.empty(2**60, dtype=torch.uint8), lambda *_, **__: np.empty(2**57)]
)
def test_a_failed_allocation_is_no_rejection(monkeypatch, capsys, fail):
    monkeypatch.setattr(se, "ksd", fail)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["ksd", "run.npz"])
    assert capsys.readouterr().err.startswith("stein-ext: error: out of memory")


@pytest.mark.exhaustive
def test_the_file_is_written_though_nobody_listens():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "thin", "run.npz", "-m", "5000", "--out", "kept.csv"], stdout=writing, check=False)
    os.close(writing)
    assert (done.returncode, len(se.read_text("kept.csv"))) == (141, 5000)


def test_a_closed_stdout(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert cli.main(["thin", "run.npz", "--out", "kept.npy"]) == 0
    assert len(np.load("kept.npy")) == 100


@pytest.mark.exhaustive
def test_a_full_disk(capsys):
    os.symlink("/dev/full", "kept.csv")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["thin", "run.npz", "--out", "kept.csv"])
    assert "kept.csv: No space left" in capsys.readouterr().err
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "info"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (2, "stein-ext: error: the output: No space left on device\n")


@pytest.mark.exhaustive
def test_a_forked_pool_after_a_call_on_two_threads():
    program = """
import multiprocessing, torch, stein_ext as se
torch.set_num_threads(2)
x = torch.randn(3000, 5)
def value(_):
    return se.ksd(x, -x).item()
expected = value(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(value, range(2)).get(60) == [expected] * 2
assert value(0) == expected
"""
    subprocess.run([sys.executable, "-c", program], check=True)
