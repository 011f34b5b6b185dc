"""SVGD and KSD descent."""

import numpy as np
import pytest
import torch

import stein_ext as se


@pytest.mark.parametrize("method", [se.svgd, se.ksd_descent])
def test_particles_reach_the_model(device, method):
    model = torch.distributions.Normal(
        torch.tensor([2.0, -1.0], device=device), torch.tensor([1.0, 0.5], device=device)
    )
    start = torch.randn(100, 2, device=device)
    before = start.clone()
    with torch.no_grad():
        x = method(start, model, steps=200)
    assert torch.equal(start, before)
    assert not x.requires_grad
    torch.testing.assert_close(x.mean(0), model.loc, atol=0.05, rtol=0)
    torch.testing.assert_close(x.std(0), model.scale, atol=0, rtol=0.1)
    assert torch.equal(method(start, model, steps=0), start)


def test_bad_input():
    x = torch.randn(20, 2)
    with pytest.raises(TypeError, match="not an array"):
        se.svgd(x, -x, steps=3)
    with pytest.raises(ValueError, match="step_size must be positive"):
        se.svgd(x, torch.neg, steps=3, step_size=0)
    with pytest.raises(ValueError, match="differentiable"):
        se.ksd_descent(x, lambda x: -np.asarray(x.detach()), steps=3)
