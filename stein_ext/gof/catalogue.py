"""The one list of tests, which feeds the command line, the tests of level and the benchmark."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from stein_ext.gof.aggregated import aggregated_ksd_test
from stein_ext.gof.fssd import fssd_test
from stein_ext.gof.incomplete import incomplete_ksd_test
from stein_ext.gof.ksd import ksd_test
from stein_ext.gof.linear import linear_ksd_test
from stein_ext.gof.lsd import lsd_test
from stein_ext.gof.nystrom import nystrom_ksd_test
from stein_ext.gof.results import SteinTestResult


class Entry(NamedTuple):
    run: Callable[..., SteinTestResult]  # of the points and their scores, at least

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
}
