"""A sample, with all that is known of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from stein_ext._util import trees
from stein_ext._util.checks import check_finite
from stein_ext._util.inputs import as_companion, as_count, check_choice
from stein_ext._util.labels import aligned
from stein_ext._util.run import BackendName, Run
from stein_ext.draws import export
from stein_ext.draws.form import Form
from stein_ext.draws.functions import Scorer, on_rows
from stein_ext.draws.parsing import Reading, by_chain, parse
from stein_ext.models.log_densities import LogDensityScore
from stein_ext.models.scores import is_distribution, is_model

if TYPE_CHECKING:
    from stein_ext.types import LogDensity, Sample, Score


class Draws:
    """A sample with all that is known of it. Every function that takes `x` takes one, and then needs no `score`.

    `x` and `score` take any of their usual forms, other than files. `names` label the columns, `weights` are one for
    each row, and `divergences` a count for each chain. `from_stan` marks Stan's output. `log_prob` is the model's
    unnormalised log density at `(n, d)` unconstrained points, and `constrain` maps those to the user's variables.
    `chains` says whether the arrays begin with an axis of chains, where their shapes leave that open.

    >>> draws = Draws({"mu": torch.zeros(4, 100), "w": torch.ones(4, 100, 2)}, lambda p: {k: -v for k, v in p.items()})
    >>> draws.names, draws.x.shape, draws.take([0, 5]).to_dict()["w"].shape
    (('mu', 'w[0]', 'w[1]'), torch.Size([4, 100, 3]), torch.Size([2, 2]))
    """

    rows: Tensor
    """The `(n, d)` points, with the chains end to end."""
    lengths: tuple[int, ...]
    """Of the chains. A sample without chains has one."""
    names: tuple[str, ...] | None = None
    weights: Tensor | None = None
    divergences: tuple[int, ...] | None = None
    dropped_columns: tuple[str, ...] = ()
    """Those of a table that were no parameters."""
    from_stan: bool = False
    model: Any = None
    """The `score`, if it can be evaluated anywhere."""
    log_prob: Any = None
    constrain: Callable[[Any], Any] | None = None

    _scores: Tensor | None = None
    _form = Form()
    _has_chain_axis = False
    _coordinates: export.Coordinates | None = None
    _lent: tuple[str, ...] = ()  # the fields that an adapter took from another library, which a pickle leaves out
    _is_unbounded = False  # by the word of a model that another rank holds
    _space: Any = None  # the map from a bounded model's own points, if the rows are their images
    _places: Tensor | None = None  # of the rows in the table that they came from, where those are others

    def __init__(
        self,
        x: "Sample",
        score: "Score | None" = None,
        names: Iterable[Any] | None = None,
        from_stan: bool = False,
        *,
        weights: Any = None,
        divergences: Iterable[int] | None = None,
        log_prob: "LogDensity | None" = None,
        constrain: Callable[[Any], Any] | None = None,
        chains: bool | None = None,
    ) -> None:
        check_choice(chains, "chains", (None, True, False))
        if constrain is not None and not callable(constrain):
            raise TypeError(f"constrain must be a function of the points, not {type(constrain).__name__}")
        self._read(x, score, Reading(chains))
        self._learn(x, names=names, weights=weights, divergences=divergences, log_prob=log_prob)
        self.from_stan = from_stan or self.from_stan
        if constrain is not None:
            self.constrain, self._lent = constrain, tuple(name for name in self._lent if name != "constrain")

    def __new__(cls, *fields: Any, **_: Any) -> "Draws":
        draws = object.__new__(cls)
        if len(fields) == 4:  # as both stored layouts have them: of a named tuple, for which pickle calls no __init__
            Draws.__init__(draws, *fields)
        return draws

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # which has the signature

    def _read(self, x: Any, score: Any, reading: Reading) -> None:
        model = score if is_model(score) else None
        values = None if model is not None else score
        if isinstance(x, Draws):
            for name, value in x.__dict__.items():
                setattr(self, name, value)
            self._places = None
            if score is not None:
                self._scores = None if values is None else x._scores_from(values, reading)
                self.model, self.log_prob = model, self.log_prob if model is None else None
                self._lent = tuple(name for name in self._lent if name != "model")
            return
        if is_distribution(model) and len(shape := getattr(model, "event_shape", ())) > 1:
            reading = Reading(reading.chains, len(shape), reading.name, reading.score_name)
        parsed = parse(x, values, reading)
        self.rows, self._scores, self._form, self.model = parsed.rows, parsed.scores, parsed.form, model
        self.lengths, self._has_chain_axis = tuple(parsed.lengths or [len(parsed.rows)]), parsed.lengths is not None
        if parsed.names is not None:
            self.names, self.dropped_columns, self._places = tuple(map(str, parsed.names)), parsed.dropped, parsed.order
            self.divergences = parsed.divergences

    def _scores_from(self, values: Any, reading: Reading) -> Tensor:
        if trees.is_tree(values) and not isinstance(values, (list, tuple)):
            shaped = parse(self._form.points(self.x), values, Reading(self._has_chain_axis, 1, "x", reading.score_name))
        else:
            is_pooled = getattr(values, "shape", None) == self.rows.shape
            shaped = parse(self.rows if is_pooled else self.x, values, Reading(score_name=reading.score_name))
        return as_companion(shaped.scores, reading.score_name, self.rows)

    def _learn(
        self, given: Any, *, names: Any = None, weights: Any = None, divergences: Any = None, log_prob: Any = None
    ) -> None:
        """What a call's own arguments add. `given` is the user's `x`, whose labels they may share."""
        if names is not None:
            self.names = tuple(map(str, [names] if isinstance(names, str) else names))
            if len(self.names) != self.rows.shape[1]:
                raise ValueError(f"there are {len(self.names)} names, but x has {self.rows.shape[1]} columns")
        if weights is not None:
            self.weights = self._per_row(weights, given, "weights")
            if self.weights.ndim != 1:
                raise ValueError(f"weights has shape {tuple(self.weights.shape)}, but must have one for each row")
        if divergences is not None:
            self.divergences = tuple(as_count(count, "divergences", 0) for count in divergences)
            if len(self.divergences) != len(self.lengths):
                raise ValueError(f"divergences must have a count for each of the {len(self.lengths)} chains")
        if log_prob is not None:
            if not (callable(log_prob) or hasattr(log_prob, "log_prob")):
                raise TypeError(f"log_prob must be a function of the points, not {type(log_prob).__name__}")
            self.log_prob = log_prob
            if self.model is None:
                self.model = log_prob if hasattr(log_prob, "log_prob") else LogDensityScore(log_prob)

    @property
    def x(self) -> Any:
        """The points: `(n, d)`, `(chains, n, d)`, or a list of chains if their lengths differ."""
        return self._by_chain(self.rows)

    @property
    def scores(self) -> Tensor:
        """The `(n, d)` scores of the `rows`. A model is evaluated afresh."""
        return self._scores if self._scores is not None else self._evaluated(Run(), "score", True)

    @property
    def score(self) -> Any:
        """The scores in the shape of `x`, or None if there are none."""
        return None if self._scores is None and self.model is None else self._by_chain(self.scores)

    def take(self, indices: Any) -> "Draws":
        """The rows at `indices`, which count through the chains as those of `thin` do, or that a mask selects."""
        rows = torch.arange(n := len(self.rows), device=self.rows.device)
        if not isinstance(indices, slice):
            indices = torch.as_tensor(indices if isinstance(indices, Tensor) else _as_array(indices)).to(rows.device)
            is_mask = indices.dtype == torch.bool and indices.shape == (n,)
            is_whole = indices.ndim == 1 and len(indices) and indices.dtype in (torch.int32, torch.int64)
            if not (is_mask or (is_whole and -n <= indices.min() <= indices.max() < n)):
                raise ValueError(f"indices must be a non-empty list of integer rows below {n:,}, or a mask of them")
        if not len(rows := rows[indices]):
            raise ValueError("indices select no row")
        return self._at(rows)._with(lengths=(len(rows),), _has_chain_axis=False, divergences=None, from_stan=False)

    def to_dict(self) -> dict[str, Any]:
        """The user's variables by name, after `constrain`. Each is `(n, ...)`, or in chains as `x` is."""
        return {name: self._by_chain(values) for name, values in self._variables().items()}

    def to_arviz(self) -> Any:
        """The same as a `DataTree` with a `posterior`, or as `InferenceData` for an ArviZ before 1.0."""
        return export.data_tree(self._variables(), self.lengths, self.weights, self._coordinates)

    def _variables(self) -> dict[str, Tensor]:
        return export.variables(self.rows, self._form, self.names, self.constrain)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.score, self.names, self.from_stan))

    def __repr__(self) -> str:
        (n, d), chains = self.rows.shape, f" in {len(self.lengths):,} chains" * (len(self.lengths) > 1)
        known = {"weights": self.weights, "scores": self._scores, "a model": self.model}
        held = " and ".join(name for name, value in known.items() if value is not None) or "no scores"
        return f"<Draws: {n:,} rows of {d:,} columns{chains}, with {held}>"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | dict.fromkeys(self._lent) | {"_form": tuple(self._form)}  # torch.load needs no other class
        return state | ({"_recorded": self._variables()} if "constrain" in self._lent else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = {"_divergences": "divergences", "_dropped_columns": "dropped_columns"}  # in the second layout
        vars(self).update({stored.get(name, name): value for name, value in state.items()})
        self._form = Form(*self._form)
        if recorded := vars(self).pop("_recorded", None):
            self.constrain = export.Recorded(self.rows, recorded)

    # The rest is for the package's own methods.

    @property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(self.lengths))

    @property
    def _labels(self) -> tuple[str, ...]:
        return self.names or tuple(f"x[{k}]" for k in range(self.rows.shape[1]))

    def _by_chain(self, values: Tensor) -> Any:
        if not self._has_chain_axis:
            return values
        is_even = len(set(self.lengths)) == 1
        return values.unflatten(0, (len(self.lengths), -1)) if is_even else list(values.split(self.lengths))

    def _with(self, **changes: Any) -> "Draws":
        draws = object.__new__(Draws)
        for name, value in (*self.__dict__.items(), *changes.items()):
            setattr(draws, name, value)
        return draws

    def _mapped(self, change: Callable[[Tensor], Tensor], names: Sequence[str] = ("rows", "_scores")) -> "Draws":
        return self._with(**{name: change(value) for name in names if (value := getattr(self, name)) is not None})

    def _at(self, rows: Tensor) -> "Draws":
        return self._mapped(lambda values: values[rows.to(values.device)], ("rows", "_scores", "weights", "_places"))

    def _where(self, is_kept: Tensor) -> "Draws":
        """Some of the rows, each in its chain."""
        return self._at(is_kept)._with(lengths=tuple(int(chain.sum()) for chain in is_kept.split(self.lengths)))

    def _columns(self, kept: list[int]) -> "Draws":
        """Without the model, which needs them all."""
        labels = self._labels
        names = tuple(labels[k] for k in kept)
        return self._mapped(lambda values: values[:, kept])._with(names=names, model=None, log_prob=None, _form=Form())

    def _scorer(self, backend: BackendName, name: str = "score") -> Scorer:
        return Scorer(self.model, self._form, backend, name)

    def _evaluated(self, run: Run, name: str, keeps_graph: bool) -> Tensor:
        if self.model is None:
            raise TypeError(f"x holds no scores: pass `{name}`, or Draws that have one, such as a reader returns")
        scorer = self._scorer(run.backend, name)
        return (scorer.checked if run.check_finite else scorer)(self.rows, keeps_graph=keeps_graph)

    def _function(self, function: Any, name: str) -> Callable[[Tensor], Tensor]:
        """A user's function of these points, as one of rows."""
        return on_rows(function, self._form, name)

    def _per_row(self, values: Any, given: Any, name: str) -> Tensor:
        """(n, ...), in float64: an array with the rows of `given`, in chains or not, or a function of the points."""
        x, lengths, places = self.rows, self.lengths, self._places
        if callable(values) or hasattr(values, "log_prob"):
            values, places = self._function(values, name)(x.detach()), None
        elif self._has_chain_axis and isinstance(values, (list, tuple)) and len(x) > len(values) == len(lengths):
            values, places = torch.cat([as_companion(each, name, x, torch.float64) for each in values]), None
        elif not isinstance(values, Tensor):
            values = by_chain(aligned(values, given, name, columns=False))
        values = as_companion(values, name, x, torch.float64)
        if len(set(lengths)) == 1 and tuple(values.shape[:2]) == (len(lengths), lengths[0]):
            values, places = values.flatten(0, 1), None
        if values.shape[:1] != x.shape[:1] or not values.numel():
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but must have a row for each of the {len(x):,} points"
            )
        return values if places is None else values[places]

    def _check_finite(self, values: Tensor, name: str) -> None:
        """Of (n, ...) values."""
        try:
            check_finite(values.detach()[None], name)
        except ValueError:
            for index, chain in enumerate(values.detach().split(self.lengths) if len(self.lengths) > 1 else ()):
                check_finite(chain[None], f"chain {index}" if name == "x" else f"the {name} of chain {index}")
            raise


def _as_array(indices: Any) -> Any:
    array = np.asarray(indices)
    return array.astype(np.int64) if array.dtype.kind in "iu" else array.copy()
