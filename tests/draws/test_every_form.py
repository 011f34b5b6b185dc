"""Every function that takes a sample gives the same result for every form of it."""

import inspect
import json
from collections import namedtuple
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions

import stein_ext as se
from stein_ext import cli

xarray = pytest.importorskip("xarray")
CHAINS = torch.randn(2, 60, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROWS, MEAN = CHAINS.flatten(0, 1), torch.tensor([0.3, 0.0, -0.2], dtype=torch.float64)
KERNEL, Pair = se.IMQ(2.0), namedtuple("Pair", "a b")
pytestmark = pytest.mark.filterwarnings("ignore:svgd stopped")


def of_test(test, **options):
    def run(x, *score):
        seeded = (
            {"generator": torch.Generator().manual_seed(1)} if "generator" in inspect.signature(test).parameters else {}
        )
        result = test(x, *score, **options, **seeded)
        return result.statistic, result.pvalue

    return run


def side_by_side(value):
    """Of whatever form particles came back in."""
    leaves = torch.utils._pytree.tree_leaves(value)
    return torch.cat([leaf.reshape(len(leaf), -1) for leaf in leaves], 1)


def log_density(point):
    return -sum(leaf.square().sum() for leaf in torch.utils._pytree.tree_leaves(point))


def lines(ax):
    return [torch.as_tensor(line.get_xydata()) for line in ax.lines]


def drawn(plot, *given, **options):
    return lines(plot(*given, ax=se.plot.detached_axes(), **options))


FEW = {"n_resamples": 19}
FUNCTIONS = {
    "ksd": se.ksd,
    "ksd_squared": se.ksd_squared,
    "approximate_ksd": lambda *given: se.approximate_ksd(*given).value,
    "cumulative_ksd": se.cumulative_ksd,
    "stein_gram": se.stein_gram,
    "stein_terms": se.stein_terms,
    "stein_matvec": partial(se.stein_matvec, v=ROWS[:, 0]),
    "kernel_matvec": lambda x, *_: se.kernel_matvec(x, ROWS[:, 0]),
    "mmd_squared": lambda x, *_: se.mmd_squared(x, x),
    "estimate_score": lambda x, *_: se.estimate_score(x),
    "witness": se.witness,
    "ksd_diagnostics": se.ksd_diagnostics,
    "thin": partial(se.thin, m=5),
    "compress": partial(se.compress, m=5),
    "stein_weights": partial(se.stein_weights, tolerance=0.5),
    "expectation": lambda *given: se.expectation(ROWS.sin(), *given, method="polynomial").standard_error,
    "summary": lambda *given: sorted(se.summary(*given).values()),
    "from_log_prob": lambda x, *_: se.from_log_prob(x, log_density).scores.sum(0),
    "stein_operator": partial(se.stein_operator, critic=torch.tanh),
    "lsd": partial(se.lsd, critic=torch.tanh),
    "AffineCritic": lambda *given: se.AffineCritic.fit(*given).matrix,
    "unconstrain": lambda *given: [
        torch.cat(list(each)).view(-1)
        for each in se.unconstrain(*given, support=distributions.constraints.greater_than(-9))
    ],
    "median_bandwidth": lambda x, *_: se.median_bandwidth(x),
    "ksd_test": of_test(se.ksd_test, **FEW),
    "aggregated_ksd_test": of_test(se.aggregated_ksd_test, bandwidths=[1.0, 2.0], **FEW),
    "nystrom_ksd_test": of_test(se.nystrom_ksd_test, **FEW),
    "incomplete_ksd_test": of_test(se.incomplete_ksd_test, **FEW),
    "linear_ksd_test": of_test(se.linear_ksd_test),
    "fssd_test": of_test(se.fssd_test, optimise=False, **FEW),
    "lsd_test": of_test(se.lsd_test, critic="affine"),
    "stein_identity_test": of_test(se.stein_identity_test, critic=torch.tanh),
    "relative_ksd_test": of_test(se.relative_ksd_test, score_q=distributions.Normal(0.0, 1.0)),
    "mode_weight_test": lambda x, *_: of_test(se.mode_weight_test, modes=[[-1.0, 0, 0], [1.0, 0, 0]], **FEW)(
        x, distributions.Normal(0.0, 1.0)
    ),
    "check": lambda *given: [(each.evidence, each.rhat) for each in se.check(*given).parameters],
    "plot.cumulative_ksd": partial(drawn, se.plot.cumulative_ksd),
    "plot.thinned": lambda x, *_: drawn(se.plot.thinned, x, [1, 70]),
}
OF_MODELS = {
    "svgd": lambda *given: side_by_side(se.svgd(*given, steps=2)),
    "ksd_descent": partial(se.ksd_descent, kernel=KERNEL, steps=2),
}
OF_BATCHES = "ksd", "approximate_ksd", "ksd_squared", "AffineCritic", "median_bandwidth"


def as_dict(x):
    return {"a": x[..., 0], "b": x[..., 1:]}


def score_of_dict(point):
    return {"b": MEAN[1:] - point["b"], "a": MEAN[0] - point["a"]}


def frame(x):
    table = pd.DataFrame(x.reshape(-1, 3).numpy(), columns=["a", "b[0]", "b[1]"])
    return table if x.ndim == 2 else table.assign(chain=np.arange(120) // 60, draw=np.arange(120) % 60)


def labelled(x):
    return xarray.DataArray(x.numpy(), dims=["chain", "draw", "parameter"]).transpose("draw", "parameter", "chain")


def dataset(x):
    return xarray.Dataset({"a": (["chain", "draw"], x[..., 0]), "b": (["chain", "draw", "k"], x[..., 1:])})


def saved(x, name):
    frame(x).to_csv(name, index=False)
    return name


def archive(x):
    np.savez("run.npz", x=x, score=MEAN - x)
    return ("run.npz",)


def both(form):
    return lambda x: (form(x), form(MEAN - x))


def model(x):
    return MEAN - x


# Each takes rows or chains. A form that ends in "function" brings a model.
FORMS = {
    "NumPy": both(torch.Tensor.numpy),
    "lists": both(torch.Tensor.tolist),
    "a function": lambda x: (x, model),
    "a frame": both(frame),
    "a frame and a function": lambda x: (frame(x), model),
    "a dict": both(as_dict),
    "a dict and a function": lambda x: (as_dict(x), score_of_dict),
    "a nested tree": both(lambda x: {"p": Pair(x[..., 0], [x[..., 1], x[..., 2]])}),
    "a tuple": both(lambda x: (x[..., 0], x[..., 1:])),
    "Draws": lambda x: (se.Draws(x, MEAN - x),),
    "Draws with a function": lambda x: (se.Draws(as_dict(x), score_of_dict),),
    "Draws with a log density function": lambda x: (se.Draws(x, log_prob=lambda z: -(z - MEAN).square().sum(1) / 2),),
    "Draws and other scores": lambda x: (se.Draws(x, x), MEAN - x),
    "text files": lambda x: (saved(x, "x.csv"), saved(MEAN - x, "s.csv")),
    "a file and a function": lambda x: (saved(x, "x.csv"), model),
    "an archive": archive,
}
CHAIN_FORMS = {
    "a list of chains": both(list),
    "a list of frames": both(lambda x: [frame(chain) for chain in x]),
    "a list of dicts": both(lambda x: [as_dict(chain) for chain in x]),
    "a frame indexed by chain": both(lambda x: frame(x).set_index(["chain", "draw"])),
    "a frame, and scores in another order": lambda x: (frame(x), frame(MEAN - x).sample(frac=1).reset_index(drop=True)),
    "a DataArray": both(labelled),
    "a Dataset": both(dataset),
    "ArviZ's tree and a function": lambda x: (xarray.DataTree.from_dict({"posterior": dataset(x)}), model),
    "a file for each chain": lambda x: (
        [saved(chain, f"x{k}.csv") for k, chain in enumerate(x)],
        [saved(MEAN - chain, f"s{k}.csv") for k, chain in enumerate(x)],
    ),
}
CASES = [(form, False) for form in FORMS] + [(form, True) for form in FORMS | CHAIN_FORMS]


@cache
def expected(name, in_chains):
    torch.manual_seed(0)
    return (FUNCTIONS | OF_MODELS)[name](se.Draws(CHAINS if in_chains else ROWS), model)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("form", "in_chains"), CASES)
def test_every_function(form, in_chains):
    given = (FORMS | CHAIN_FORMS)[form](CHAINS if in_chains else ROWS)
    is_bare = in_chains and form in ("NumPy", "lists", "a function", "a list of chains")
    for name, function in (FUNCTIONS | (OF_MODELS if form.endswith("function") else {})).items():
        if (is_bare and name in OF_BATCHES) or (name == "check" and "log density" in form):
            continue
        if name == "summary" and form not in ("NumPy", "a frame", "a dict and a function", "text files", "a Dataset"):
            continue  # it is slow, and takes its sample as expectation does
        if name == "mode_weight_test" and not in_chains and ("file" in form or form == "an archive"):
            continue  # a file is a chain
        if name in OF_MODELS and in_chains and "dict" in form:
            continue  # each leaf has a row for each particle
        wanted = expected(name, in_chains)
        torch.manual_seed(0)
        torch.testing.assert_close(function(*given), wanted, msg=lambda text, name=name: f"{name}: {text}")


def test_no_function_of_a_sample_is_left_out():
    takers = {
        name
        for name in se.__all__
        if inspect.isfunction(each := getattr(se, name)) and {"x", "x0"} & set(inspect.signature(each).parameters)
    }
    assert takers - {*FUNCTIONS, *OF_MODELS} == {"flatten_events", "discrete_ksd_squared", "discrete_ksd_test"}


@pytest.mark.parametrize("form", ["NumPy", "a frame", "a dict", "Draws", "text files"])
def test_binary_rows(form):
    bits, ising = (ROWS > 0).double(), se.Ising(torch.zeros(3, 3), torch.ones(3))
    x = FORMS[form](bits)[0]
    assert se.discrete_ksd_squared(x, ising) == se.discrete_ksd_squared(bits, ising)
    assert of_test(se.discrete_ksd_test)(x, ising) == of_test(se.discrete_ksd_test)(bits, ising)


@pytest.mark.parametrize("form", ["text files", "an archive", "a file for each chain"])
def test_the_command_line(form, capsys):
    files, *scores = ([each] if isinstance(each, str) else each for each in (FORMS | CHAIN_FORMS)[form](CHAINS))

    def run(*command):
        assert cli.main([*command, *files, *(["--scores", *scores[0]] if scores else []), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert run("ksd")["ksd"] == pytest.approx(expected("ksd", True).item())
    assert run("test")["statistic"] == pytest.approx(expected("ksd_test", True)[0])
    assert run("thin", "-m", "5")["indices"] == expected("thin", True).tolist()
    assert [chain["draws"] for chain in run("check")["chains"]] == [60, 60]
