"""What `check` returns."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from stein_ext._util.display import Displayed, plain
from stein_ext.diagnostics import _html, _text
from stein_ext.diagnostics.outcome import Outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Report(Outcome, Displayed):
    """Whether the draws come from the model, and if not, where and how far they differ. It prints as text or HTML."""

    def to_dict(self) -> dict[str, Any]:
        """In values that strict JSON can hold: None stands for what is not finite."""
        return plain(asdict(self) | {"rhat": self.rhat, "ess": self.ess})

    def plot(self) -> "Figure":
        """Each parameter's errors, evidence, R-hat and ESS, and each chain's blame and divergences, by matplotlib."""
        from stein_ext.diagnostics._figure import draw

        return draw(self)

    def __str__(self) -> str:
        return _text.text(self)

    def _title(self) -> str:
        return f"Sampler check: {self.verdict}"

    def _html_parts(self) -> list[str]:
        return _html.parts(self)
