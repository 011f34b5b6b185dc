"""`stein-ext ksd`, `test` and `thin`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import DATA

import stein_ext as se
from stein_ext import cli
from stein_ext.cli.analyses import TESTS
from stein_ext.gof import SCORE_TESTS

STAN = DATA / "stan"
X = np.random.default_rng(0).normal(size=(200, 2))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savetxt("x.csv", X, delimiter=",", header="=1+1,$b^$", comments="")
    np.save("score.npy", 1 - X)
    np.savez("run.npz", x=X, score=1 - X)

    def run(line, *more):
        assert cli.main([*line.split(), *map(str, more), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_ksd(run, device):
    assert run("ksd run.npz --device", device)["ksd"] == pytest.approx(se.ksd(X, 1 - X).item(), rel=1e-10)
    got = run("ksd --kernel rbf --bandwidth 2 --preconditioner covariance --burn-in 50 --scores score.npy x.csv")
    kernel = se.RBF(2.0, preconditioner=np.cov(X[50:].T))
    assert (got["ksd"], got["n"]) == (pytest.approx(se.ksd(X[50:], 1 - X[50:], kernel).item(), rel=1e-10), 150)


@pytest.mark.parametrize("method", TESTS)
def test_tests(run, method):
    got = run("test x.csv --scores score.npy --seed 3 --method", method)
    options = SCORE_TESTS[method].options(generator=torch.Generator().manual_seed(3))
    expected = TESTS[method](X, 1 - X, **options)
    assert (got["statistic"], got["pvalue"], got["reject"]) == (expected.statistic, expected.pvalue, expected.reject)


def test_stan_chains_are_read_as_chains(run):
    first = STAN / "normal_diagnostic.csv"
    Path("second.csv").write_text(first.read_text().replace("0.46447359", "0.5"))
    assert run("ksd --bandwidth 1", first)["ksd"] == pytest.approx(0.1338293991593293, rel=1e-10)
    assert run("test", first)["bootstrap"] == "auto"
    both = run("test second.csv", first)
    assert "one seed" in both["notes"][0]
    assert (both["chains"], both["n"], both["bootstrap"]) == (2, 600, "auto")


def test_copies_are_allowed_for_and_an_inconclusive_test_is_no_pass(run, capsys):
    for name, rows in ("chain", X.repeat(4, 0)), ("stuck", X[:6].repeat(50, 0)):
        np.savez(f"{name}.npz", x=rows, score=-rows)
    assert "copies" in run("test chain.npz")["notes"][0]
    assert "leave it at auto" in run("test chain.npz --bootstrap rademacher")["warnings"][0]
    stuck = run("test stuck.npz")
    assert (stuck["inconclusive"], stuck["reject"], len(stuck["warnings"])) == (True, False, 1)
    assert cli.main(["test", "stuck.npz", "--fail-on-reject"]) == 1
    assert "inconclusive" in capsys.readouterr().out


def test_thin_counts_rows_as_the_file_does_and_writes_names_as_text(run):
    indices = run("thin x.csv --scores score.npy -m 7 --burn-in 20 --out kept.csv")["indices"]
    assert indices == (20 + se.thin(X[20:], 1 - X[20:], 7)).tolist()
    assert np.array_equal(se.read_text("kept.csv"), X[indices])
    assert Path("kept.csv").read_text().startswith("'=1+1,$b^$\n")


@pytest.mark.parametrize("command", ["ksd", "test", "thin"])
def test_a_plot_leaves_the_result_alone(run, command):
    plain, plotted = (run(f"{command} x.csv --scores score.npy {more}") for more in ("", "--plot out.png"))
    assert plotted == (plain | {"ksd": pytest.approx(plain["ksd"], rel=1e-10)} if command == "ksd" else plain)
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_write_keeps_the_old_file(run, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    Path("kept.csv").write_text("old")
    before = sorted(Path().iterdir())
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(SystemExit, match="2"):
        run("thin run.npz --out kept.csv")
    assert (Path("kept.csv").read_text(), sorted(Path().iterdir())) == ("old", before)


def test_the_exit_code_follows_the_verdict_on_request(run, capsys):
    assert cli.main(["test", "run.npz"]) == 0
    assert "reject the model" in capsys.readouterr().out
    assert cli.main(["test", "run.npz", "--fail-on-reject"]) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ksd", "no FILE"),
        ("ksd missing.csv", "missing.csv: No such file"),
        ("ksd x.csv", "--scores"),
        ("ksd run.npz --bandwidth 0", "--bandwidth"),
        ("ksd run.npz --device nowhere", "cannot use 'nowhere'"),
        ("ksd run.npz --burn-in 200", "leaves none"),
        ("ksd run.npz --plot no/folder.png", "no folder"),
        ("test run.npz --whiten --preconditioner variance", "leave out --preconditioner"),
        ("test run.npz --alpha 2", "alpha"),
        ("test run.npz --method fssd --bootstrap markov", "belong to --method ksd"),
        ("thin x.csv --scores score.npy --out x.csv", "would be overwritten"),
    ],
)
def test_bad_use(run, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        run(line)
    assert message in capsys.readouterr().err


def test_a_badly_scaled_file_is_whitened_unless_a_kernel_is_named(run, capsys):
    path = STAN / "unequal_units.csv"
    assert len(set(run("thin -m 20", path)["indices"])) >= 15
    for command in "test", "thin":
        for flags, whitened in (
            ("", True),
            ("--no-whiten", False),
            ("--kernel imq", False),
            ("--kernel rbf --whiten", True),
        ):
            got = run(f"{command} {flags}", path)
            assert (got["whitened"], ["--whiten" in each for each in got["warnings"]]) == (whitened, [True][whitened:])
    x, score, *_ = se.read_stan(path)
    assert run("ksd", path)["ksd"] == se.ksd(x[0], score[0]).item()
    assert run("ksd --whiten", path)["ksd"] == se.ksd(x[0], score[0], se.Whitened()).item()
    assert cli.main(["thin", str(path)]) == 0
    assert "the kernel is Whitened(" in capsys.readouterr().err


def test_check(run, capsys):
    got = run("check x.csv --scores score.npy --html report.html --plot report.png")
    expected = se.check(X, 1 - X, names=["=1+1", "$b^$"], generator=torch.Generator().manual_seed(0))
    assert (got, got["verdict"]) == (expected.to_dict(), "fail")
    assert Path("report.html").read_text() == expected.to_html()
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")
    assert run("check", STAN / "normal_diagnostic.csv")["chains"][0]["divergences"] == 0


def test_check_takes_chains_of_any_length_and_only_a_pass_exits_0(run, capsys):
    np.savez("long.npz", x=X, score=-X)
    np.savez("short.npz", x=-X[:150], score=X[:150])
    np.savez("few.npz", x=X[:8], score=-X[:8])
    assert [chain["draws"] for chain in run("check long.npz short.npz --burn-in 10")["chains"]] == [190, 140]
    for name, code, verdict in ("long", 0, "PASS"), ("run", 1, "FAIL"), ("few", 1, "INCONCLUSIVE"):
        assert cli.main(["check", f"{name}.npz", "--fail-on-reject"]) == code
        assert capsys.readouterr().out.startswith(verdict)
