"""Sums of waves."""

import math

import oracle
import pytest
import torch
from cases import gradients
from hypothesis import given
from hypothesis import strategies as st


def fourier_sums(x, values, frequencies, backend):
    return torch.ops.stein_ext.fourier_sums(x, values, frequencies, backend)


def by_complex_numbers(x, values, frequencies):
    sums = torch.exp(2j * math.pi * (frequencies.double() @ x.double().mT)) @ values.to(torch.complex128)
    return torch.stack([sums.real, sums.imag], 1)


def assert_sums(target, dtype, n, d, columns, count, batch=1, reach=1.0):
    x, values, frequencies = (torch.randn(batch, *shape, dtype=dtype) for shape in ((n, d), (n, columns), (count, d)))
    frequencies *= reach / d**0.5
    error = target(fourier_sums, x, values, frequencies) - by_complex_numbers(x, values, frequencies)
    assert (error.abs() <= oracle.TOLERANCE[dtype] * max(1, reach) * values.abs().sum(1)[:, None, None]).all()


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (333, 3, 4, 50), (130, 70, 5, 7), (65, 2, 71, 130)], ids=str)
def test_against_complex_exponentials(target, dtype, shape):
    assert_sums(target, dtype, *shape, batch=2)


@pytest.mark.large
@pytest.mark.parametrize("reach", [1e-6, 1.0, 1000.0])
def test_many_rows_and_any_length_of_wave(target, dtype, reach):
    assert_sums(target, dtype, 20_001, 2, 3, 20, reach=reach)


@pytest.mark.large
def test_any_shape(target, dtype):
    @given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 14), st.integers(1, 100))
    def check(n, d, columns, count):
        assert_sums(target, dtype, n, d, columns, count)

    check()


def test_gradients(target):
    x, values, frequencies, upstream = (
        torch.randn(2, *shape, dtype=torch.float64) for shape in ((40, 3), (40, 4), (5, 3), (2, 5, 4))
    )
    torch.testing.assert_close(
        gradients(lambda *given: (target(fourier_sums, *given, frequencies) * upstream).sum(), x, values),
        gradients(lambda *given: (by_complex_numbers(*given, frequencies) * upstream).sum(), x, values),
    )


@pytest.mark.native
@pytest.mark.large
def test_the_same_bits_at_any_thread_count(target):
    given, results = (torch.randn(1, 30_000, 3), torch.randn(1, 30_000, 4), torch.randn(1, 100, 3)), []
    threads = torch.get_num_threads()
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(target(fourier_sums, *given))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
