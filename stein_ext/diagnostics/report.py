"""What `check` returns."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from stein_ext.diagnostics import _html, _text
from stein_ext.diagnostics.outcome import Outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Report(Outcome):
    """Whether the draws come from the model, and if not, where they differ. It prints as text, or as HTML."""

    def to_dict(self) -> dict[str, Any]:
        """In values that strict JSON can hold: None stands for what is not finite."""
        return _plain(asdict(self) | {"rhat": self.rhat, "ess": self.ess})

    def to_html(self) -> str:
        """A page that needs no other file."""
        return _html.page(self)

    def plot(self) -> "Figure":
        """Each parameter's evidence, R-hat and ESS, and each chain's blame. It needs matplotlib."""
        from stein_ext.diagnostics._figure import draw

        return draw(self)

    def __str__(self) -> str:
        return _text.text(self)

    def _repr_html_(self) -> str:
        return _html.fragment(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
