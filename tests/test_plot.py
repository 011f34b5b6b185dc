import pytest
import torch
from matplotlib.figure import Figure

import stein_ext as se


def test_plots_show_the_numbers():
    x, axes = torch.randn(200, 2), Figure().subplots(1, 3)
    result = se.ksd_test(x, 1 - x)
    assert se.plot.null_distribution(result, ax=axes[0]).lines[-1].get_xdata()[0] == result.statistic
    assert sum(bar.get_height() for bar in axes[0].patches) == 1000
    curve = se.plot.cumulative_ksd(x, 1 - x, ax=axes[1], label="$x^$").lines[-1]
    assert (curve.get_xdata()[-1], curve.get_ydata()[-1]) == pytest.approx((200, se.ksd(x, 1 - x).item()))
    assert axes[1].get_xscale() == axes[1].get_yscale() == "log"
    arrows = se.plot.witness(x, 1 - x, ax=axes[2]).collections[0]
    field = se.witness(x, 1 - x, at=arrows.XY)
    assert (pytest.approx(field[:, 0].numpy()), pytest.approx(field[:, 1].numpy())) == (arrows.U, arrows.V)
    axes[0].figure.draw_without_rendering()
    with pytest.raises(ValueError, match="two dimensions"):
        se.plot.witness(x[:, :1], torch.neg)
    with pytest.raises(ValueError, match="does not resample"):
        se.plot.null_distribution(se.linear_ksd_test(x, -x))
