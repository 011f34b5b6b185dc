"""Seeded property-based tests, over shapes, strides, permutations, shifts and scalings."""

import oracle
import torch
from hypothesis import given
from hypothesis import strategies as st

import stein_ext as se


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    n, d = draw(st.integers(2, 110)), draw(st.integers(1, 35))
    metric = oracle.preconditioner(draw(st.sampled_from(["plain", "diagonal", "dense"])), d)
    make = oracle.KERNELS[draw(st.sampled_from(sorted(oracle.KERNELS)))]
    kernel = make(10 ** draw(st.floats(-0.5, 2)) * d**0.5, preconditioner=metric)
    return kernel, *oracle.sample(n, d, draw(st.sampled_from([torch.float32, torch.float64])))


@given(problems(), st.floats(-1e5, 1e5))
def test_the_promise_holds_at_any_shape_and_shift(target, problem, shift):
    kernel, x, s = problem
    oracle.assert_statistics(target, kernel, x + shift, s, oracle.radial_gram(kernel, x + shift, s))


@given(problems())
def test_the_order_of_the_rows_does_not_matter(target, problem):
    kernel, x, s = problem
    order = torch.randperm(len(x))
    oracle.assert_statistics(target, kernel, x[order], s[order], oracle.radial_gram(kernel, x, s))


@given(problems(), st.integers(-20, 20))
def test_a_change_of_units_scales_the_result(target, problem, power):
    kernel, x, s = problem
    scale = 2.0**power
    got = target(se.stein_gram, x * scale, s / scale, kernel.with_bandwidth(kernel.bandwidth * scale))
    oracle.assert_dense(got * scale**2, oracle.radial_gram(kernel, x, s))


@given(problems())
def test_strides_do_not_change_a_bit(target, problem):
    kernel, x, s = problem

    def strided(x, s, **options):
        skipping, transposed = x.repeat_interleave(2, 0)[::2], s.T.contiguous().T
        return se.stein_matvec(skipping, transposed, x[:1, 0].expand(len(x)), kernel, **options)

    assert torch.equal(target(strided, x, s), target(se.stein_matvec, x, s, x[0, 0].repeat(len(x)), kernel))


@given(problems())
def test_integer_weights_act_as_repeated_rows(target, problem):
    kernel, x, s = problem
    counts = torch.randint(1, 3, (len(x),))
    u = oracle.radial_gram(kernel, x.repeat_interleave(counts, 0), s.repeat_interleave(counts, 0))
    oracle.assert_sum(target(se.ksd_squared, x, s, kernel, statistic="v", weights=counts), u, 1 / u.numel(), x.dtype)
