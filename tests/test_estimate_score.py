"""The data's own score."""

import pytest
import torch
from cases import COMPOSITES, in_units, on_target

import stein_ext as se
from stein_ext.estimation import score as module


def dense(kernel, x, ridge, at):
    """With the gradients of k by central differences."""

    def gram(a, b):
        return se.stein_terms(a, 0 * a, kernel, y=b, score_y=0 * b, backend="torch").k

    def repulsion(z):
        steps = 1e-5 * torch.eye(x.shape[1], dtype=x.dtype)
        return torch.stack([(gram(x + step, z) - gram(x - step, z)).sum(0) / 2e-5 for step in steps], 1)

    scores = -torch.linalg.solve(gram(x, x) + ridge * torch.eye(len(x)), repulsion(x))
    return scores, -(repulsion(at) + gram(at, x) @ scores) / ridge


@pytest.mark.parametrize("name", ["plain", "whitened", "nested", "sum", "linear", "preconditioned radial"])
@pytest.mark.large
def test_the_dense_formula(target, name, monkeypatch):
    monkeypatch.setattr(module, "_MOST_LANDMARKS", 20)  # so that the solver has work to do
    x, at = torch.randn(90, 3, dtype=torch.float64), torch.randn(7, 3, dtype=torch.float64)
    kernel = COMPOSITES.get(name, se.RBF()).resolved(x)
    for places, expected in zip((None, at), dense(kernel, x, 0.3, at), strict=True):
        got = on_target(target, kernel)(se.estimate_score, x, kernel, ridge=0.3, at=places)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_badly_scaled", [False, True])
def test_the_default_finds_a_normal_score(is_badly_scaled):
    z = torch.randn(2600, 3)
    x, scores = in_units(z, -z) if is_badly_scaled else (z, -z)
    for got, wanted in (
        (se.estimate_score(x[100:]), scores[100:]),
        (se.estimate_score(x[100:], at=x[:100]), scores[:100]),
    ):
        assert got.dtype == torch.float32
        assert ((got - wanted).square().mean(0) < 0.1 * wanted.square().mean(0)).all()


def test_bad_input():
    x = torch.randn(20, 2)
    mistakes = {
        "ridge must be": lambda: se.estimate_score(x, ridge=0),
        "x must be finite": lambda: se.estimate_score(x / 0),
        "at must be finite": lambda: se.estimate_score(x, at=x / 0),
        "2 distinct points": lambda: se.estimate_score(0 * x),
        "has weights": lambda: se.estimate_score(se.Draws(x, weights=torch.rand(20))),
    }
    for cause, call in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            call()
