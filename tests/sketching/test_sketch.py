"""The running `Sketch`."""

import copy
import io
import pickle

import pytest
import torch
from cases import COMPOSITES, DATA

import stein_ext as se

X = torch.randn(6, 500, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ROWS = X.flatten(0, 1)


def fed(sketch, batches):
    for batch in batches:
        sketch.update(batch, 0.1 - batch)
    return sketch


def numbers(sketch):
    return sketch.n, sketch.compute().value.item(), sketch.compute().error.item()


@pytest.mark.parametrize("name", ["whitened", "nested", "sum", "whitened linear"])
def test_batches_give_the_ksd_of_all_the_rows(device, name):
    sketch, weights = (
        se.Sketch(X[0].to(device), COMPOSITES[name]),
        torch.rand(6, 500) * torch.logspace(0, 2, 6)[:, None],
    )
    for batch, own in zip(X.to(device), weights.to(device), strict=True):
        sketch.update(batch, lambda x: 0.1 - x, own)
    estimate = sketch.compute()
    exact = se.ksd(ROWS.to(device), 0.1 - ROWS.to(device), sketch.kernel, weights=weights.flatten().to(device))
    assert sketch.n == 3000
    assert (estimate.value - exact).abs() <= 2 * estimate.error + 1e-10 * exact < 0.05 * exact


def test_merging_and_resetting():
    first = se.Sketch(X[0])
    second, size = copy.deepcopy(first), len(pickle.dumps(first))
    whole = numbers(fed(first, [ROWS]))
    first.reset()
    assert fed(first, X[:2]).merge(fed(second, [*X[2:], ROWS[:0]])) is first
    assert numbers(first) == pytest.approx(whole, rel=1e-6)
    assert second.n == 2000
    assert len(pickle.dumps(first)) < size + 100


@pytest.mark.parametrize("name", ["whitened", "nested", "sum", "linear"])
def test_a_state_dict_goes_on_where_it_stopped(name):
    sketch, other = fed(se.Sketch(X[0], COMPOSITES[name]), X[:3]), se.Sketch(3 * X[1], COMPOSITES[name], features=96)
    torch.save(sketch.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    unpickled = pickle.loads(pickle.dumps(sketch))
    assert numbers(fed(sketch, X[3:])) == numbers(fed(other, X[3:])) == numbers(fed(unpickled, X[3:]))
    assert sketch.merge(other).n == 6000


def test_a_stored_state_in_format_1():
    stored = torch.load(DATA / "sketch_format_1.pt", weights_only=True)
    sketch = se.Sketch(X[0, :, :2], se.Whitened() + se.Linear())
    sketch.load_state_dict(stored["state"])
    assert numbers(fed(sketch, [stored["more"]])) == pytest.approx(stored["expected"], rel=1e-6)


LATE_NAN = ROWS.index_fill(0, torch.tensor(2999), torch.nan)
MISTAKES = {
    "x must be finite, but has a NaN in row 2999": lambda sketch: sketch.update(LATE_NAN, ROWS),
    "score must be finite": lambda sketch: sketch.update(ROWS, LATE_NAN),
    "weights must": lambda sketch: sketch.update(ROWS, ROWS, LATE_NAN[:, 0]),
    "x has 2 columns, but the sketch's pilot has 3": lambda sketch: sketch.update(ROWS[:, :2], torch.neg),
    "pass one point as": lambda sketch: sketch.update(ROWS[0], torch.neg),
    "overflows": lambda sketch: sketch.update(ROWS, 1e308 * ROWS.sign()),
    "other features": lambda sketch: sketch.merge(fed(se.Sketch(X[0]), X)),
    "must be a Sketch": lambda sketch: sketch.merge(ROWS),
    "in format 1": lambda sketch: sketch.load_state_dict({}),
    "the state's kernel is RBF": lambda sketch: sketch.load_state_dict(se.Sketch(X[0], se.RBF()).state_dict()),
    "the state has 2 columns": lambda sketch: sketch.load_state_dict(se.Sketch(X[0, :, :2]).state_dict()),
    "its sums are not those": lambda sketch: sketch.load_state_dict(sketch.state_dict() | {"sums": torch.zeros(3)}),
    "no rows yet": lambda _: se.Sketch(X[0]).compute(),
    "features must be from": lambda _: se.Sketch(X[0], features=10**9),
    "pilot must be finite": lambda _: se.Sketch(LATE_NAN),
    "Radial cannot be sketched": lambda _: se.Sketch(X[0], COMPOSITES["radial"]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(cause):
    sketch = fed(se.Sketch(X[0], features=96), X[:1])
    before = numbers(sketch)
    with pytest.raises((ValueError, TypeError), match=cause):
        MISTAKES[cause](sketch)
    assert numbers(sketch) == before
