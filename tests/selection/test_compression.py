"""Swaps, regularised and gradient-free thinning, and `compress`."""

import inspect
import json

import numpy as np
import oracle
import pytest
import torch
from cases import CHAINS, recorded

import stein_ext as se
from stein_ext import cli
from stein_ext._pairs import Pairs
from stein_ext._util.run import Run


def ksd_of(chosen, x, s, kernel):
    indices, weights = chosen
    return (weights @ se.stein_gram(x[indices], s[indices], kernel) @ weights).sqrt().item()


KERNELS = [
    se.RBF(1.0),
    se.Whitened(2 * se.IMQ()),
    se.IMQ(1.0) + se.Tilted(se.RBF(2.0), lambda x: 2 + x[:, 0].sin()),
    se.IMQ(1.0) + se.Linear(1.0),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_columns(target, kernel):
    x, s = oracle.sample(70, 3)
    u, expected = (
        Pairs(x.to(target.device), s.to(target.device), kernel, Run(target.backend)).columns(),
        se.stein_gram(x, s, kernel),
    )
    torch.testing.assert_close(
        torch.stack([u.diagonal, u.column(69), u.column(3)]).cpu(),
        torch.stack([expected.diagonal(), expected[69], expected[3]]),
    )


@recorded("goodpoints_swap_*")
def test_passes_agree_with_goodpoints(target, case):
    for passes, name in (1, "one_pass"), (3, "three_passes"):
        assert (
            target(se.thin, case.X, case.S, case.m, se.IMQ(case.bandwidth), passes=passes).tolist()
            == case.expected[name]
        )


@recorded("regularised_*")
def test_regularised_thinning_agrees_with_kernax(target, case):
    def log_prob(x):
        return (
            torch.tensor(case.mixture_weights).log() - (x[:, None] - x.new_tensor(case.means)).square().sum(2) / 2
        ).logsumexp(1)

    def thin(score=case.S, **options):
        return target(se.thin, case.X, score, case.m, **options).tolist()

    laplacian = torch.tensor(case.expected["laplacian"], dtype=torch.float64)
    assert thin(log_prob=case.log_p, laplacian=laplacian) == case.expected["idx"]
    assert thin(log_prob=case.log_p, laplacian=laplacian, regularisation=0.5) == case.expected["idx_lambda_half"]
    assert thin(log_prob=case.log_p + 1e6) == case.expected["idx_no_laplacian"]
    if target.device == "cpu":
        assert thin(se.score_from_log_prob(log_prob), log_prob=log_prob, laplacian=True) == case.expected["idx"]


def test_regularised_thinning_in_mixed_units():
    def log_prob(x):
        z = x / units
        return (
            torch.logaddexp(np.log(0.2) - (z[:, 0] + 3) ** 2 / 2, np.log(0.8) - (z[:, 0] - 3) ** 2 / 2)
            - z[:, 1] ** 2 / 2
        )

    x, units = torch.randn(1500, 2).double(), torch.tensor([1e-3, 1e3]).double()
    x[:, 0] += 6 * (torch.rand(1500) < 0.8) - 3
    options, score = {"log_prob": log_prob, "laplacian": True}, se.score_from_log_prob(log_prob)
    plain, regularised = (
        (x[se.thin(x * units, score, 150, **each), 0] < 0).double().mean()
        for each in ({"kernel": se.Whitened()}, options)
    )
    assert regularised < 0.3 < plain
    with pytest.warns(se.ScalingWarning, match="laplacian=True"):
        se.thin(x * units, score, 5, laplacian=torch.zeros(1500))


@recorded("gradient_free_*")
def test_gradient_free_thinning(target, case):
    thinning = pytest.importorskip("stein_thinning.thinning")
    ours, given = se.compat.stein_thinning.thin_gf, (case.X, case.log_p, case.log_q, case.S, case.m)
    assert list(inspect.signature(ours).parameters)[:8] == list(inspect.signature(thinning.thin_gf).parameters)
    options = {"default": {}, "raw_med": {"standardize": False, "preconditioner": "med"}, "capped": {"range_cap": 0.8}}
    for name, each in options.items():
        assert target(ours, *given, **each).tolist() == case.expected[f"idx_{name}"]
    with pytest.warns(UserWarning, match="by more than 10"):
        ours(case.X, 1e3 * case.log_p, *given[2:])


@pytest.mark.parametrize(("kind", "peer"), [("equal", 0.0359), ("simplex", 0.0208), ("signed", 0.0235)])
def test_compress_beats_goodpoints(device, kind, peer):
    x = torch.from_numpy(0.3 + 1.2 * np.random.RandomState(3111).standard_normal((4096, 3))).to(device)
    chosen = se.compress(x, -x, 64, se.IMQ(6**0.5), weights=kind)
    assert len(chosen.indices) <= 64
    assert chosen.weights.sum().item() == pytest.approx(1)
    assert kind == "signed" or chosen.weights.min() > 0
    assert ksd_of(chosen, x, -x, se.IMQ(6**0.5)) < peer


@pytest.mark.parametrize("kind", ["simplex", "signed"])
def test_the_weights_are_the_best_on_their_rows(target, kind):
    (x, s), kernel = oracle.sample(150, 2), se.IMQ(1.5)
    indices, weights = target(se.compress, x, s, 12, kernel, weights=kind)
    best = torch.linalg.solve(oracle.gram(kernel, x[indices], s[indices]), torch.ones_like(weights))
    torch.testing.assert_close(weights, best / best.sum())


@pytest.mark.parametrize("kind", ["equal", "simplex", "signed"])
def test_more_rows_than_there_are(dtype, kind):
    x = torch.randn(4, 2, dtype=dtype).repeat(3, 1)
    chosen = se.compress(x, -x, 30, weights=kind)
    assert (chosen.indices.max() < 4, chosen.weights.dtype) == (True, dtype)
    assert ksd_of(chosen, x, -x, se.IMQ().resolved(x)) <= 1.01 * se.ksd(x, -x)


@pytest.mark.skipif(not CHAINS.exists(), reason="the Goodwin chain is not part of the project")
def test_halving_matches_kernel_thinning_on_a_burn_in():
    x, s = (se.read_text(CHAINS / "goodwin" / name)[:8192] for name in ("theta.csv", "grad.csv"))
    with pytest.warns(se.ScalingWarning):
        assert ksd_of(se.compress(x, s, 64, se.IMQ(0.1), weights="equal"), x, s, se.IMQ(0.1)) < 3.3


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, s = oracle.sample(200, 2)
    np.savez("run.npz", x=x, score=s)
    cli.main(["thin", "run.npz", "-m", "9", "--passes", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["indices"] == se.thin(x, s, 9, passes=2).tolist()
    cli.main(["thin", "run.npz", "-m", "9", "--weights-out", "w.csv"])
    expected = np.stack(se.compress(x, s, 9), 1)
    assert np.array_equal(np.loadtxt("w.csv", delimiter=",", skiprows=1), expected)
    assert np.array_equal(np.loadtxt(capsys.readouterr().out.splitlines()), expected)


def test_errors_name_their_cause():
    x = torch.randn(9, 2)
    for options, message in [
        ({"regularisation": 1.0}, "needs log_prob"),
        ({"log_prob": torch.zeros(8)}, "a row for each of the 9"),
        ({"log_prob": x[:, 0].log()}, "log_prob must be finite"),
        ({"laplacian": True}, "not an array"),
        ({"passes": -1}, "passes must be at least 0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            se.thin(x, -x, 3, **options)
