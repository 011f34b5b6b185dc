"""The forms that input may take, and the errors for those that it may not."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import distributions

import stein_ext as se

X = torch.randn(12, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
NORMAL = distributions.Normal(0.0, 1.0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "score",
    [
        (-X).numpy(),
        (-X).tolist(),
        torch.neg,
        SimpleNamespace(score=torch.neg),
        NORMAL,
        distributions.Independent(distributions.Normal(torch.zeros(2), 1.0), 1),
        distributions.MultivariateNormal(torch.zeros(2), torch.eye(2)),
        distributions.MixtureSameFamily(
            distributions.Categorical(torch.ones(3)), distributions.MultivariateNormal(torch.zeros(3, 2), torch.eye(2))
        ),
        se.score_from_log_prob(lambda x: -0.5 * x.square().sum(-1)),
        se.score_from_log_prob(NORMAL.log_prob),
    ],
)
def test_every_form_of_score(score, mode):
    with mode():
        got = se.ksd(X.clone(), score)
    assert not got.requires_grad
    torch.testing.assert_close(got, se.ksd(X, -X))


def test_a_model_also_scores_y():
    assert torch.equal(se.stein_gram(X, NORMAL, y=X[:3]), se.stein_gram(X, -X, y=X[:3], score_y=-X[:3]))


@pytest.mark.parametrize("score", [-X[:, 0], -X[:, :1], torch.neg, NORMAL])
def test_a_vector_is_one_dimensional_data(score):
    assert torch.equal(se.ksd(X[:, 0], score), se.ksd(X[:, :1], -X[:, :1]))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (X.float(), torch.float32),
        (X.half(), torch.float32),
        (X.bfloat16(), torch.float32),
        (X.float().numpy(), torch.float32),
        ((X * 9).int(), torch.float64),
        (X.tolist(), torch.float64),
    ],
)
def test_dtypes(x, expected):
    assert se.ksd(x, -X).dtype == expected


def test_awkward_numpy_arrays():
    array = X.numpy().copy()
    array.flags.writeable = False
    for x in array, array.astype(">f8"), array[::-1].copy()[::-1], np.asfortranarray(array):
        assert torch.equal(se.ksd(x, -X), se.ksd(X, -X))


def test_kernels_are_frozen_and_can_be_pickled():
    kernel = se.IMQ(2.0, c=3.0, beta=-0.2, preconditioner=[1.0, 2.0])
    assert torch.equal(se.ksd(X, -X, pickle.loads(pickle.dumps(kernel))), se.ksd(X, -X, kernel))
    assert repr(kernel) == "IMQ(bandwidth=2, c=3, beta=-0.2, preconditioner=<shape (2,)>)"
    with pytest.raises(AttributeError):
        kernel.bandwidth = 1.0


@pytest.mark.parametrize("function", [se.ksd, se.cumulative_ksd, se.stein_gram, se.stein_terms, se.ksd_test])
@pytest.mark.parametrize("kernel", [None, se.RBF(1.0)], ids=repr)
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "a NaN"), (-torch.inf, "an infinite value")])
def test_the_first_bad_row_is_named(device, function, kernel, value, word):
    x, bad = X.to(device), X.to(device, copy=True)
    bad[7, 1] = bad[9, 0] = value
    with pytest.raises(ValueError, match=f"^x must be finite, but has {word} in row 7$"):
        function(bad, x, kernel)
    with pytest.raises(ValueError, match=f"^score must be finite, but has {word} in row 7$"):
        function(x, bad, kernel)


ERRORS = {
    "x is empty": lambda: se.ksd(X[:0], X[:0]),
    r"x must have shape \(n, d\)": lambda: se.ksd_test(X[None, None], X[None, None]),
    "x cannot be read as a rectangular": lambda: se.ksd([[1, 2], [3]], torch.neg),
    "x must hold real numbers": lambda: se.ksd(np.array(["a"]), torch.neg),
    "x must be real": lambda: se.ksd(X * 1j, torch.neg),
    "x must be a dense tensor": lambda: se.ksd(X.to_sparse(), torch.neg),
    "x has masked entries": lambda: se.ksd(np.ma.masked_less(X.numpy(), 0), torch.neg),
    r"score has shape \(2, 12\), but its points have shape \(12, 2\)": lambda: se.ksd(X, X.T),
    r"score has shape \(12,\)": lambda: se.ksd(X, lambda x: x.sum(1)),
    "score must hold real numbers": lambda: se.ksd(X, "scores"),
    "x holds no scores": lambda: se.ksd(X),
    "score is on the device meta": lambda: se.ksd(X, X.to("meta")),
    "row 3 of problem 1": lambda: se.ksd(torch.stack([X, X.index_fill(0, torch.tensor(3), torch.nan)]), torch.neg),
    "discrete distribution Poisson": lambda: se.ksd(X, distributions.Poisson(1.0)),
    r"batch shape \(3,\)": lambda: se.ksd(X[:, 0], distributions.Normal(torch.zeros(3), 1.0)),
    "one value per point": lambda: se.ksd(X, se.score_from_log_prob(lambda x: x.square().mean())),
    "differentiable torch operations": lambda: se.ksd(X, se.score_from_log_prob(lambda x: x.detach().sum(1))),
    "y needs score_y": lambda: se.stein_gram(X, -X, y=X),
    "score_y was given without y": lambda: se.stein_gram(X, -X, score_y=X),
    "their columns differ": lambda: se.stein_gram(X, torch.neg, y=X[:, 0]),
    "y must be finite": lambda: se.stein_gram(X, -X, y=X / 0, score_y=X),
    "v has 5 rows, but the matrix has 12 columns": lambda: se.stein_matvec(X, -X, X[:5]),
    "v must be finite": lambda: se.stein_matvec(X, -X, X / 0),
    "weights must not be negative, but row 1": lambda: se.ksd(X[:2], -X[:2], weights=[1, -1]),
    "weights must not all be zero": lambda: se.ksd(X, -X, weights=torch.zeros(12)),
    "2 points with positive weights": lambda: se.ksd_squared(X, -X, weights=torch.eye(12)[4]),
    "weights has shape": lambda: se.ksd(X, -X, weights=[1, 2]),
    "kernel must be an instance": lambda: se.ksd(X, -X, se.RBF),
    "beta must be negative": lambda: se.IMQ(beta=0.5),
    "c must be positive": lambda: se.IMQ(c=0),
    "bandwidth must be positive": lambda: se.RBF(0),
    "bandwidth must be positive, between": lambda: se.ksd(X, -X, se.RBF(torch.tensor(-1.0))),
    "bandwidth must be finite": lambda: se.RBF(float("nan")),
    "or 'median', not 'mean'": lambda: se.RBF("mean"),
    "pass a preconditioner": lambda: se.ksd(X, -X, se.RBF(torch.ones(2))),
    "leading 2 × 2 block": lambda: se.RBF(preconditioner=[[1, 2], [2, 1]]),
    "has -1.0 on its diagonal": lambda: se.RBF(preconditioner=[1, -1]),
    "is not symmetric": lambda: se.RBF(preconditioner=[[2, 1], [0, 2]]),
    r"preconditioner must have shape \(d, d\)": lambda: se.RBF(preconditioner=torch.ones(2, 3)),
    "but x has 2 columns": lambda: se.ksd(X, -X, se.RBF(preconditioner=torch.ones(3))),
    "statistic must be one of": lambda: se.ksd_squared(X, -X, statistic="w"),
    "backend must be one of": lambda: se.ksd(X, -X, backend="cuda"),
    "bootstrap must be one of": lambda: se.ksd_test(X, -X, bootstrap="wild"),
    "alpha must lie": lambda: se.ksd_test(X, -X, alpha=5),
    "n_resamples must be an integer": lambda: se.ksd_test(X, -X, n_resamples=1e3),
    "n_resamples=1,000,000,000,000 with 12 points needs": lambda: se.ksd_test(X, -X, n_resamples=10**12),
    "generator must be a torch.Generator": lambda: se.ksd_test(X, -X, generator=0),
    "the test needs at least 2 points": lambda: se.ksd_test(X[:1], X[:1]),
    "median bandwidth needs at least 2 points": lambda: se.ksd(X[:1], X[:1]),
    "lower max_points": lambda: se.median_bandwidth(torch.randn(10**6), max_points=10**6),
    "1000000 × 1000000 needs 4,000.00 GB.*stein_matvec": lambda: se.stein_gram(torch.randn(10**6), torch.neg),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()
