"""The one list of tests, which feeds the command line, the tests of level and the benchmark."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from stein_ext.gof.aggregated import aggregated_ksd_test
from stein_ext.gof.discrete import discrete_ksd_test
from stein_ext.gof.fssd import fssd_test
from stein_ext.gof.incomplete import incomplete_ksd_test
from stein_ext.gof.ksd import ksd_test
from stein_ext.gof.linear import linear_ksd_test
from stein_ext.gof.lsd import lsd_test
from stein_ext.gof.modes import mode_weight_test
from stein_ext.gof.nystrom import nystrom_ksd_test
from stein_ext.gof.relative import relative_ksd_test
from stein_ext.gof.results import SteinTestResult


class Entry(NamedTuple):
    run: Callable[..., SteinTestResult]  # of the points, and what it `needs` to know of the model
    needs: Literal["scores", "two scores", "a log density", "a log mass"] = "scores"

    def takes(self, option: str) -> bool:
        return option in inspect.signature(self.run).parameters

    def options(self, **offered: Any) -> dict[str, Any]:
        """Those that this test takes."""
        return {name: value for name, value in offered.items() if self.takes(name)}


CATALOGUE = {
    "ksd": Entry(ksd_test),
    "aggregated": Entry(aggregated_ksd_test),
    "linear": Entry(linear_ksd_test),
    "incomplete": Entry(incomplete_ksd_test),
    "nystrom": Entry(nystrom_ksd_test),
    "fssd": Entry(fssd_test),
    "lsd": Entry(lsd_test),
    "relative": Entry(relative_ksd_test, "two scores"),
    "modes": Entry(mode_weight_test, "a log density"),
    "discrete": Entry(discrete_ksd_test, "a log mass"),
}
SCORE_TESTS = {name: entry for name, entry in CATALOGUE.items() if entry.needs == "scores"}
