"""`stein-ext ksd --rtol`, which reads .npy files a piece at a time."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import stein_ext as se
from stein_ext import cli

X = np.random.default_rng(0).normal(size=(3, 12_000, 2)).astype(np.float32)
ROWS = X.reshape(-1, 2)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stein_ext.cli.streamed.chunk_rows", lambda *_: 7000)

    def run(points, line="", scores=None):
        for index, x in enumerate(points):
            np.save(f"x{index}.npy", x)
            np.save(f"s{index}.npy", 0.1 - x if scores is None else scores)
        xs, ss = ([f"{name}{index}.npy" for index in range(len(points))] for name in "xs")
        assert cli.main(["ksd", *xs, "--scores", *ss, "--json", "--rtol", "0.01", *line.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def in_memory(rows, kernel=None, **options):
    estimate = se.approximate_ksd(rows, 0.1 - rows, kernel, generator=torch.Generator().manual_seed(0), **options)
    return pytest.approx((estimate.value.item(), estimate.error.item(), len(rows)), rel=1e-5, abs=1e-6)


LAYOUTS = {
    "rows": [ROWS],
    "by column": [np.asfortranarray(ROWS)],
    "chains": [X],
    "chains by column": [np.asfortranarray(X)],
    "big-endian": [ROWS.astype(">f4")],
    "several files": [X[:2], X[2]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same(run, layout):
    got = run(LAYOUTS[layout])
    assert got["error"] > 0
    assert (got["ksd"], got["error"], got["n"]) == in_memory(ROWS)


@pytest.mark.exhaustive
def test_the_options(run):
    kept = X[:, 500:].reshape(-1, 2).astype(float)
    got = run([X[:2], X[2]], "--burn-in 500 --kernel rbf --preconditioner covariance --dtype float64 --plot ksd.png")
    assert got["ksd"] == pytest.approx(se.ksd(kept, 0.1 - kept, se.RBF(preconditioner=np.cov(kept.T))).item(), 1e-3)
    assert (got["n"], got["chains"], Path("ksd.png").read_bytes()[1:4]) == (len(kept), 3, b"PNG")
    got = run([ROWS[:50, 0]], "--whiten --plot short.png")
    assert (got["ksd"], got["error"], got["n"]) == in_memory(ROWS[:50, 0], se.Whitened())


def test_bad_files(run, capsys):
    late = X.copy()
    late[2, 11_990, 1] = np.nan
    mistakes = {
        "chain 2 of x0.npy must be finite, but has a NaN in row 11990": ([late],),
        "x1.npy holds the same draws as x0.npy": ([X, X],),
        "chains must have the same columns": ([ROWS, ROWS[:, :1]],),
        "but the scores in s0.npy have 5 rows": ([ROWS], "", ROWS[:5]),
        "leaves none of the 12,000 draws": ([X], "--burn-in 12000"),
        "must be a positive number, not '0'": ([X], "--rtol 0"),
        "pickled objects are never loaded": ([ROWS[:3].astype(object)],),
    }
    for cause, arguments in mistakes.items():
        with pytest.raises(SystemExit, match="2"):
            run(*arguments)
        assert cause in capsys.readouterr().err
    run([X])
    Path("x0.npy").write_bytes(Path("x0.npy").read_bytes()[:-9])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["ksd", "x0.npy", "--scores", "s0.npy", "--rtol", "0.1"])
    assert "x0.npy is damaged or cut short" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_files_are_not_held_in_memory(tmp_path):
    x = np.random.default_rng(0).standard_normal((3_000_000, 16), np.float32)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "s.npy", -x)
    script = """if True:
        from stein_ext import cli
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        before = peak()
        cli.main("ksd x.npy --scores s.npy --rtol 0.05 --progress".split())
        print(peak() - before)"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "3,000,000 in 16" in done.stdout
    assert "sketch" in done.stderr
    assert int(done.stdout.split()[-1]) < x.nbytes
