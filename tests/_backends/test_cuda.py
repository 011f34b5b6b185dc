"""What is particular to the CUDA kernels, on the emulator and on a GPU."""

import re

import emulator
import oracle
import pytest
import torch
from cases import assert_forms, assert_score, every_layout, make_kernel, random_rbm

import stein_ext as se
from stein_ext import _backends
from stein_ext._backends import self_check

emulated = pytest.mark.emulated


@emulated
@pytest.mark.parametrize("order", ["0", "1"], ids=["ascending", "descending"])
@pytest.mark.parametrize("shared_kb", ["64", "99", "227"])
@pytest.mark.parametrize("d", [3, 37])
@every_layout
def test_either_thread_order_and_any_shared_memory(target, monkeypatch, dtype, order, shared_kb, d, name, metric):
    monkeypatch.setenv("EMULATOR_REVERSED", order)
    monkeypatch.setenv("EMULATOR_SHARED_KB", shared_kb)
    (x, s), kernel = oracle.sample(140, d, dtype), make_kernel(name, metric, d)
    oracle.assert_statistics(target, kernel, x, s)
    assert_forms(target, "signs", kernel, x, s, 3)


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


MUTATIONS = {
    "barrier": ("cuda/pipeline.cuh", "    team_barrier(", "    if (false) team_barrier("),
    "copy_wait": ("cuda/pipeline.cuh", "wait_for_copies<1>", "wait_for_copies<2>"),
    "fragment_index": ("cuda/fragments.cuh", "sources.part[2 * half + 1]", "sources.part[half + 1]"),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_broken_kernel_is_caught(emulate, mutation):
    emulate()
    assert self_check.find_fault(emulator.kernels(), torch.device("cpu")) == ""
    broken = emulator.mutant(mutation, "row_sums.cu", *MUTATIONS[mutation])
    assert re.search("row sums .* differed|never awaited", self_check.find_fault(broken, torch.device("cpu")))


def test_after_a_failed_self_check_auto_warns_and_native_raises(monkeypatch):
    monkeypatch.setattr(_backends.loader, "why_no_cuda", lambda: "")
    monkeypatch.setattr(_backends, "describe_gpu", lambda _: "a test card (sm_50)")
    monkeypatch.setattr(self_check, "find_fault", lambda *_: "the row sums differed")
    monkeypatch.setattr(_backends, "_native", lambda _: None)
    absent = torch.device("cuda", 99)
    with pytest.warns(se.BackendWarning, match=r"on a test card \(sm_50\), the row sums differed"):
        assert isinstance(_backends.select("auto", absent), _backends.Twin)
    with pytest.raises(RuntimeError, match="the row sums differed"):
        _backends.select("native", absent)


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
