"""What is particular to the CUDA kernels, on the emulator and on a GPU."""

import functools
import re
from types import SimpleNamespace

import emulator
import oracle
import pytest
import torch
from cases import (
    HARD_CASES,
    assert_forms,
    assert_gradients,
    assert_score,
    assert_witness,
    every_kernel,
    every_layout,
    gradients,
    make_kernel,
    random_rbm,
)

import stein_ext as se
from stein_ext._backends import compact, launcher, planning, self_check
from stein_ext._backends.problem import Call
from stein_ext._backends.self_check import Family, find_fault

emulated = pytest.mark.emulated


@emulated
@pytest.mark.parametrize("order", ["0", "1"], ids=["ascending", "descending"])
@pytest.mark.parametrize("shared_kb", ["64", "99", "227"])
@pytest.mark.parametrize("d", [3, 37])
@every_layout
@pytest.mark.exhaustive
def test_either_thread_order_and_any_shared_memory(target, monkeypatch, dtype, order, shared_kb, d, name, metric):
    monkeypatch.setattr(compact.GpuCompact, "_MOST_PAIRS", 0)
    monkeypatch.setenv("EMULATOR_REVERSED", order)
    monkeypatch.setenv("EMULATOR_SHARED_KB", shared_kb)
    (x, s), kernel = oracle.sample(140, d, dtype), make_kernel(name, metric, d)
    oracle.assert_statistics(target, kernel, x, s)
    assert_forms(target, "signs", kernel, x, s, 3)


@emulated
@pytest.mark.parametrize(("order", "shared_kb"), [("0", "227"), ("1", "163"), ("0", "99"), ("1", "64")])
@pytest.mark.parametrize("d", [3, 50, 64, 150])
@every_layout
@pytest.mark.exhaustive
def test_pullbacks_in_any_shared_memory(target, monkeypatch, order, shared_kb, d, name, metric):
    monkeypatch.setattr(compact.GpuCompact, "_MOST_PAIRS", 0)
    monkeypatch.setenv("EMULATOR_REVERSED", order)
    monkeypatch.setenv("EMULATOR_SHARED_KB", shared_kb)
    (x, s), kernel = oracle.sample(139, d, torch.float32), make_kernel(name, metric, d)
    assert_witness(target, kernel, x, s, x[:37] + 0.1)
    assert_gradients(
        lambda x, s: target(se.ksd_squared, x, s, kernel, statistic="v"),
        lambda x, s: oracle.radial_gram(kernel, x, s).mean(),
        x,
        s,
    )


@emulated
@pytest.mark.parametrize(
    ("name", "metric", "d", "shared_kb"),
    [("rbf", "plain", 3, "227"), ("imq", "plain", 19, "99"), ("imq", "diagonal", 3, "227"), ("rbf", "plain", 67, "64")],
)
@pytest.mark.large
@pytest.mark.exhaustive
def test_pullbacks_whose_blocks_take_many_tiles(target, monkeypatch, shared_kb, name, metric, d):
    """A small problem has a block for each tile, unless its batch fills the card."""
    monkeypatch.setattr(compact.GpuCompact, "_MOST_PAIRS", 0)
    monkeypatch.setenv("EMULATOR_SHARED_KB", shared_kb)
    (x, s), kernel = oracle.sample(17_000, d, torch.float32), make_kernel(name, metric, d)
    expected = se.witness(x.double(), s.double(), kernel, at=x[:9].double(), backend="torch")
    oracle.assert_dense(target(se.witness, x, s, kernel, at=x[:9]), expected)
    x, s = (each[: 43 * 130].view(43, 130, d) for each in (x, s))
    got = gradients(lambda x, s: target(se.ksd, x, s, kernel).sum(), x, s)
    wanted = gradients(lambda x, s: se.ksd(x, s, kernel, backend="torch").sum(), x.double(), s.double())
    for pair in zip(got, wanted, strict=True):
        oracle.assert_dense(*pair)


@emulated
def test_the_other_kernels_in_descending_order(target, monkeypatch, dtype):
    monkeypatch.setenv("EMULATOR_REVERSED", "1")
    (x, s), kernel = oracle.sample(140, 3, dtype), se.IMQ(2.0)
    u = oracle.gram(kernel, x, s)
    oracle.assert_dense(target(se.stein_gram, x, s, kernel), u)
    oracle.assert_dense(sum(target(se.stein_terms, x, s, kernel)[1:]), u)
    oracle.assert_dense(target(se.stein_matvec, x, s, s, kernel), u @ s.double(), u.abs() @ s.double().abs())
    assert_forms(target, "counts", kernel, x, s, 3)
    assert_score(target, random_rbm(70, 70, dtype=dtype, scale=0.1), torch.randn(70, 70, dtype=dtype))
    for kernel in "small gradient", "small witness", "whole gradient":
        assert self_check.find_fault(emulator.kernels(), CPU, Family(kernel, dtype, d=131)) == ""


@pytest.fixture(params=[("0", "1"), ("0", "-1"), ("1", "0")], ids=["ampere-up", "ampere-down", "hopper"])
def worst_hardware(request, monkeypatch):
    """Either kind of tensor core, with half of the promised tolerance."""
    monkeypatch.setenv("EMULATOR_HOPPER", request.param[0])
    monkeypatch.setenv("EMULATOR_ERRORS", request.param[1])
    monkeypatch.setitem(oracle.TOLERANCE, torch.float32, 5e-6)
    monkeypatch.setattr(compact.GpuCompact, "_MOST_PAIRS", 0)


@emulated
@pytest.mark.parametrize("d", [1, 10, 26, 64])
@every_kernel
@pytest.mark.exhaustive
def test_copies_near_the_trust_threshold_keep_a_margin_of_two(target, worst_hardware, name, d):
    """Copies share one rounding error, and coordinates of one size share the truncation's too."""
    kernel, norms = oracle.KERNELS[name](1.0), torch.logspace(-0.5, 1, 12)
    directions = torch.nn.functional.normalize(1 + 0.3 * torch.rand(12, 1, d), dim=-1)
    x = torch.cat([torch.zeros(12, 25, d), (directions * norms.sqrt()[:, None, None]).expand(-1, 15, -1)], 1)
    got = target(se.ksd_squared, x, torch.zeros_like(x), kernel, weights=(torch.arange(40) >= 25).double())
    assert (got / oracle.gram(kernel, x[0, :1], x[0, :1])[0, 0] - 1).abs().max() <= oracle.TOLERANCE[torch.float32]


@emulated
@pytest.mark.parametrize("case", ["modes_3", "burn_in", "repeated"])
@pytest.mark.parametrize(
    "kernel", [se.RBF(4.0), se.IMQ(4.0), se.Matern52(6.0), se.IMQ(9.0, beta=-4.0), se.IMQ(99.0, beta=-1000.0)], ids=repr
)
def test_values_gradients_and_the_witness_keep_a_margin_of_two(target, worst_hardware, kernel, case):
    x, s = (value.float() for value in HARD_CASES[case](*oracle.sample(48, 5)))
    oracle.assert_statistics(target, kernel, x, s)
    assert_witness(target, kernel, x, s, x)
    assert_gradients(
        lambda x, s: target(se.ksd_squared, x, s, kernel, statistic="v"),
        lambda x, s: oracle.radial_gram(kernel, x, s).mean(),
        x,
        s,
    )


CPU = torch.device("cpu")
MUTATIONS = {
    "barrier": ("row sums", "row_sums.cu", "cuda/pipeline.cuh", "    team_barrier(", "    if (false) team_barrier("),
    "copy_wait": ("row sums", "row_sums.cu", "cuda/pipeline.cuh", "wait_for_copies<1>", "wait_for_copies<2>"),
    "fragment": ("row sums", "row_sums.cu", "cuda/fragments.cuh", "part[2 * half + 1]", "part[half + 1]"),
    "transpose": ("small witness", "compact.cu", "cuda/compact.cu", "tile > owner_tile", "tile < owner_tile"),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.exhaustive
def test_a_broken_kernel_is_caught(emulate, mutation):
    emulate()
    kernel, *change = MUTATIONS[mutation]
    fault = self_check.find_fault(emulator.mutant(mutation, *change), CPU, Family(kernel))
    assert re.search(f"{kernel} .*(differed|never awaited)", fault)


@pytest.mark.parametrize("kernel", self_check.KERNELS)
def test_sound_kernels_pass_the_self_check(emulate, kernel):
    emulate()
    for family in [*list(self_check.families_of(kernel))[::13], Family(kernel, d=131)]:
        assert self_check.find_fault(emulator.kernels(), CPU, family) == ""


@pytest.fixture
def test_card(monkeypatch):
    """A GPU's backend over the CPU's kernels, whose self-checks give the listed outcomes and then pass."""
    kernels, checked, outcomes = planning._native(CPU), [], {}

    def find_fault(native, device, family):
        checked.append(family)
        return outcomes.pop(family.kernel, lambda: "")()

    monkeypatch.setattr(planning.loader, "why_no_cuda", lambda: "")
    monkeypatch.setattr(planning, "describe_gpu", lambda _: "a test card (sm_50)")
    monkeypatch.setattr(planning, "_native", lambda _: kernels)
    monkeypatch.setattr(planning, "_warned", set())
    monkeypatch.setattr(planning, "_gpu_fault", functools.cache(planning._gpu_fault.__wrapped__))
    monkeypatch.setattr(self_check, "find_fault", find_fault)
    monkeypatch.setattr(Call, "device", torch.device("cuda", 99))
    return checked, outcomes


@pytest.mark.parametrize("kernel", ["row sums", "matrix"])
def test_after_a_failed_self_check_auto_warns_and_native_raises(test_card, kernel):
    (x, s), (_, outcomes) = oracle.sample(40, 2), test_card
    outcomes[kernel] = lambda: "the sums differed"
    with pytest.warns(se.BackendWarning, match=r"on a test card \(sm_50\), the sums differed"):
        oracle.assert_dense(se.stein_gram(x, s, se.RBF(1.0)), oracle.gram(se.RBF(1.0), x, s))
    with pytest.raises(RuntimeError, match="the sums differed"):
        se.stein_gram(x, s, se.RBF(1.0), backend="native")


def test_each_family_is_checked_once_before_its_first_use(test_card):
    checked, _ = test_card
    for d in 200, 300:
        se.stein_terms(*oracle.sample(9, d), se.Matern52(1.0, preconditioner=torch.ones(d)))
    assert checked == [Family(), Family("terms", torch.float64, "matern52", True, 131)]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: out of memory")])
def test_a_lack_of_memory_is_no_fault(test_card, monkeypatch, error):
    def fail(*_):
        raise error

    _, outcomes = test_card
    outcomes["matrix"] = lambda: find_fault(SimpleNamespace(dense=fail), CPU, Family("matrix"))
    with pytest.raises(type(error)):
        se.stein_gram(*oracle.sample(9, 2))
    assert se.stein_gram(*oracle.sample(9, 2), backend="native").shape == (9, 9)


def test_a_card_that_is_slow_in_float64_gets_shorter_launches():
    h100, rtx4090, t4 = (
        launcher.card_share(SimpleNamespace(major=major, minor=minor, multi_processor_count=count))
        for major, minor, count in [(9, 0, 132), (8, 9, 128), (7, 5, 40)]
    )
    assert h100 == 1 > 10 * rtx4090 > 30 * t4


@pytest.mark.gpu
def test_input_from_a_side_stream():
    x, s = (value.cuda() for value in oracle.sample(3000, 20, torch.float32))
    expected, late = se.ksd(x, s, se.RBF(5.0), backend="native"), torch.zeros_like(x)
    model = random_rbm(20, 5).cuda()
    expected_score = model.score(x, backend="native")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(x)
        assert torch.equal(model.score(late, backend="native"), expected_score)
        assert torch.equal(se.ksd(late, s, se.RBF(5.0), backend="native"), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_on_a_second_gpu():
    x, s = oracle.sample(300, 5)
    got = se.ksd(x.to("cuda:1"), s.to("cuda:1"), backend="native")
    assert (got.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(got.cpu(), se.ksd(x, s))


@pytest.mark.gpu
@pytest.mark.parametrize("d", [3, 50, 150])
@every_layout
def test_many_blocks_and_tiles_agree_with_the_twin(dtype, d, name, metric):
    (x, s), kernel = (value.cuda() for value in oracle.sample(20_011, d, dtype)), make_kernel(name, metric, d)
    got, expected = (se.cumulative_ksd(x, s, kernel, backend=backend) for backend in ("native", "torch"))
    torch.testing.assert_close(got, expected, rtol=oracle.TOLERANCE[dtype], atol=0)


@pytest.mark.gpu
def test_a_matrix_of_more_than_2_to_the_31_entries():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB on the GPU")
    x, s = (value.cuda() for value in oracle.sample(47_000, 2, torch.float32))
    corner = se.stein_gram(x, s, se.IMQ(1.0), backend="native")[-50:, -50:]
    oracle.assert_dense(corner.cpu(), oracle.gram(se.IMQ(1.0), x[-50:].cpu(), s[-50:].cpu()))
