"""How a call is to be run."""

from typing import Any, Literal, NamedTuple

from stein_ext._util.inputs import check_choice
from stein_ext._util.progress import Progress

BackendName = Literal["auto", "native", "torch"]


class Run(NamedTuple):
    backend: BackendName = "auto"
    progress: bool | None = False
    check_finite: bool = True

    @classmethod
    def of(cls, backend: Any, progress: Any = False, check_finite: Any = True) -> "Run":
        """From a user's arguments."""
        if progress is None and check_finite is True and type(backend) is str and backend == "auto":
            return _USUAL
        check_choice(check_finite, "check_finite", (True, False))
        check_choice(backend, "backend", ("auto", "native", "torch"))
        check_choice(progress, "progress", (None, True, False))
        return cls(backend, progress, check_finite)

    def quiet(self) -> "Run":
        """For the steps of a call that has a bar of its own."""
        return Run(self.backend, False, self.check_finite)

    def bar(self, label: str, total: float = 0) -> Progress:
        return Progress(label, self.progress, total)


_USUAL = Run("auto", None, True)
