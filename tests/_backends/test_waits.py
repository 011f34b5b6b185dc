"""How often a call waits for the card. Without one, CPU tensors stand in for remote ones on the emulator."""

import warnings
from contextlib import contextmanager

import oracle
import pytest
import torch
from cases import COMPOSITES, every_composite, on_target
from torch.utils._python_dispatch import TorchDispatchMode

import stein_ext as se
from stein_ext._backends import compact, launcher, streams
from stein_ext._util import waits

both_routes = pytest.mark.parametrize("route", ["small", "tiles"])
on_a_card = pytest.mark.parametrize("target", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture
def remote(target, monkeypatch, route):
    """A context that lists the waits within it."""
    if route == "tiles":
        monkeypatch.setattr(compact.GpuCompact, "_MOST_PAIRS", 0)
    if target.name == "cuda":
        return waits_on_a_gpu
    monkeypatch.setattr(waits, "is_remote", lambda tensor: not hasattr(tensor, "is_a_number"))
    full = torch.full

    def on_the_host(*arguments, **options):
        tensor = full(*arguments, **options)
        if options.get("device") == "cpu":
            tensor.is_a_number = True
        return tensor

    monkeypatch.setattr(torch, "full", on_the_host)
    return looks_at_values


@contextmanager
def waits_on_a_gpu():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        seen = []
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")
    seen += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@contextmanager
def looks_at_values():
    seen = []

    def watch(patch, owner, name):
        original = getattr(owner, name)

        def watched(self, *arguments, **options):
            seen.extend([] if hasattr(self, "is_a_number") else [name])
            return original(self, *arguments, **options)

        patch.setattr(owner, name, watched)

    with pytest.MonkeyPatch.context() as patch:
        for name in "item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__":
            watch(patch, torch.Tensor, name)
        watch(patch, streams.Streams, "pause")
        yield seen


def count(remote, call):
    call()  # the first has the self-check
    with remote() as seen:
        call()
    return seen


def sample_on(target, n=70, d=5):
    return [value.to(target.device) for value in oracle.sample(n, d, torch.float32)]


@on_a_card
@both_routes
@pytest.mark.parametrize("bandwidth", [2.0, "median"])
def test_a_call_waits_once_and_so_does_its_backward_pass(target, remote, bandwidth):
    (x, s), kernel = sample_on(target), se.IMQ(bandwidth)
    weights, leaf = torch.rand(70, device=x.device), x.clone().requires_grad_()
    for call in (
        lambda: se.ksd(x, s, kernel),
        lambda: se.ksd_squared(x, s, kernel, weights=weights),
        lambda: se.ksd(x.view(2, 35, 5), s.view(2, 35, 5), se.RBF(3.0)),
        lambda: se.witness(x, s, kernel),
        lambda: se.witness(x, s, kernel, at=s[:40]),
    ):
        assert len(count(remote, call)) == 1
    for value in se.ksd(leaf, s, kernel), se.ksd_squared(leaf, s, kernel, weights=weights):
        assert len(count(remote, lambda value=value: torch.autograd.grad(value, leaf, retain_graph=True))) == 1


@on_a_card
@pytest.mark.parametrize("route", ["tiles"])
def test_the_other_ops_wait_once(target, remote):
    (x, s), kernel = sample_on(target), se.RBF(2.0)
    for function in se.stein_gram, se.stein_terms, se.cumulative_ksd:
        assert len(count(remote, lambda function=function: function(x, s, kernel))) == 1
    assert len(count(remote, lambda: se.stein_matvec(x, s, s, kernel))) == 1
    assert len(count(remote, lambda: se.median_bandwidth(x, max_points=20))) == 1


def training_step(x, s, kernel, weights=None, check_finite=False):
    leaves, options = [x.detach().requires_grad_(), s.detach().requires_grad_()], {"check_finite": check_finite}
    loss = se.ksd(*leaves, kernel, weights=weights, **options) + se.ksd_squared(*leaves, kernel, **options)
    field = se.witness(*leaves, kernel, **options)
    return loss.detach(), field.detach(), *torch.autograd.grad(loss + field.square().sum(), leaves)


@on_a_card
@both_routes
def test_without_check_finite_nothing_waits(target, remote):
    x, s = sample_on(target)
    weights = torch.rand(70, device=x.device)
    for arguments in [se.RBF(2.0)], [se.Matern52(x.new_tensor(2.0)), weights], [se.IMQ()]:
        assert count(remote, lambda arguments=arguments: training_step(x, s, *arguments)) == []
        unchecked, checked = (training_step(x, s, *arguments, check_finite=check) for check in (False, True))
        torch.testing.assert_close(unchecked, checked, rtol=0, atol=0)


@on_a_card
@both_routes
def test_deferred_checks_name_the_cause_or_take_the_slower_way(target, remote):
    x, s = sample_on(target)
    bad, ones = x.index_fill(0, torch.tensor(7, device=x.device), torch.inf), torch.ones(70, device=x.device)
    for message, call in {
        "x must be finite, but has an infinite value in row 7": lambda: se.ksd(bad, s),
        "score must be finite": lambda: se.witness(x, bad, se.RBF(1.0)),
        "at must be finite": lambda: se.witness(x, s, se.RBF(1.0), at=bad),
        "all 70 points that it uses are equal": lambda: se.ksd(0 * x, s),
        "bandwidth must be positive": lambda: se.ksd(x, s, se.RBF(-ones[0])),
        "must not be negative": lambda: se.ksd(x, s, weights=-ones),
        "must not all be zero": lambda: se.ksd(x, s, weights=0 * ones),
        "overflows": lambda: se.ksd_squared(x, 1e25 * s, se.RBF(1.0)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    ties = torch.cat([x[:1].expand(60, -1), x[:10]])
    for points, scores in (x, 1e21 * s), (ties, s):
        expected = oracle.gram(
            se.IMQ(torch.pdist(points).cpu()[torch.pdist(points).cpu() > 0].quantile(0.5).item()),
            points.cpu(),
            scores.cpu(),
        )
        assert se.ksd(points, scores).item() == pytest.approx(expected.mean().sqrt().item(), rel=1e-5)
    assert se.ksd(x, s, se.RBF(1.0), weights=ones - 2 * (x[:, 0] > 1), check_finite=False).isnan()


@on_a_card
@pytest.mark.parametrize("route", ["tiles"])
def test_a_long_call_refuses_bad_input_after_its_first_launch(target, remote, monkeypatch):
    monkeypatch.setattr(launcher, "_GPU_WORK", 1e5)
    x, s = sample_on(target, 300)
    se.ksd(x[:40], s[:40], se.RBF(1.0))
    launches, launch = [], launcher.Launcher._launch
    monkeypatch.setattr(launcher.Launcher, "_launch", lambda *arguments: launches.append(launch(*arguments)))
    with pytest.raises(ValueError, match="score must be finite"):
        se.ksd(x, s / 0, se.RBF(1.0))
    assert len(launches) == 1


@pytest.mark.parametrize("n", [8, 40])
@pytest.mark.parametrize("where", [0, 1])
@pytest.mark.parametrize("kernel", [se.RBF(1.0), se.IMQ(), se.Matern52(2.0, preconditioner=[1.0, 2.0])], ids=repr)
def test_without_check_finite_a_nan_gives_a_nan(target, n, where, kernel):
    values = oracle.sample(n, 2, torch.float32)
    values[where][5, 1] = torch.nan
    leaf = values[0].requires_grad_()
    for function in se.ksd, se.ksd_squared, se.witness:
        result = target(function, *values, kernel, check_finite=False)
        assert result.isnan().any()
        assert torch.autograd.grad(result.sum(), leaf)[0].isnan().any()


@every_composite
@pytest.mark.parametrize("target", ["avx2", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_composite_kernels_without_check_finite(target, name):
    (x, s), kernel, target = oracle.sample(40, 3), COMPOSITES[name], on_target(target, COMPOSITES[name])
    for function in se.ksd, se.witness:
        assert torch.equal(target(function, x, s, kernel, check_finite=False), target(function, x, s, kernel))
        for bad in (x.index_fill(0, torch.tensor(3), torch.nan), s), (x, s.index_fill(0, torch.tensor(3), torch.nan)):
            assert target(function, *bad, kernel, check_finite=False).isnan().any()


def test_check_finite_is_a_switch():
    with pytest.raises(ValueError, match="check_finite must be one of True, False"):
        se.ksd([0.0, 1.0], torch.neg, check_finite="no")


def test_a_mode_still_sees_a_small_call():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, options=None):
            seen.append(str(op))
            return op(*arguments, **options or {})

    (x, s), seen = oracle.sample(40, 2), []
    with Watcher():
        se.witness(x, s, se.RBF(1.0))
    assert "stein_ext.witness.default" in seen


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch has no such tag")
def test_the_ops_are_kept_out_of_compiled_cuda_graphs():
    for name in "discrepancy", "_sample_gradients", "witness", "median_bandwidth":
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.stein_ext, name).default.tags


@pytest.mark.gpu
@pytest.mark.parametrize("n", [100, 5000])
def test_a_training_step_is_captured_in_a_cuda_graph(n):
    x, s = (value.cuda() for value in oracle.sample(n, 20, torch.float32))
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        training_step(x, s, se.IMQ(5.0))
    with torch.cuda.graph(graph):
        results = training_step(x, s, se.IMQ(5.0))
    x.mul_(1.5)
    graph.replay()
    torch.testing.assert_close(results, training_step(x, s, se.IMQ(5.0), check_finite=True), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")  # the compiler's own
def test_reduce_overhead():
    def loss(x):
        return se.ksd(2 * x, x.sin(), se.IMQ()).square()

    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(200, 5, device="cuda", requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(*((value := f(x), *torch.autograd.grad(value, x)) for f in (compiled, loss)))
