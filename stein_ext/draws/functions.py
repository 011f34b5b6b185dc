"""A user's functions and models, which take points in the user's form, as functions of rows."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stein_ext._util.checks import is_concrete
from stein_ext._util.inputs import as_real_tensor
from stein_ext._util.run import BackendName
from stein_ext.draws.form import Form
from stein_ext.models.chunks import check_rows_apart, in_chunks
from stein_ext.models.rbm import GaussBernRBM
from stein_ext.models.scores import check_distribution, in_any_precision, is_distribution, score_function

Attempt = tuple[Callable[[Tensor], Any], Form]
_passed: WeakValueDictionary[int, Any] = WeakValueDictionary()  # so that a training loop is checked only once


class FirstThatWorks:
    """Calls a function on tensors if it takes them, and else on arrays. For a dict, plain rows are tried last."""

    def __init__(self, on_tensors: Any, on_arrays: Any, form: Form) -> None:
        self._attempts: list[Attempt] = []
        for each in [form, Form(form.library)] if isinstance(form.skeleton, Mapping) else [form]:
            if on_tensors is not None:
                self._attempts.append((partial(_on_tensors, on_tensors, each), each))
            if on_arrays is not None and each.library:
                self._attempts.append((partial(_on_arrays, on_arrays, each), each))

    def __call__(self, rows: Tensor) -> tuple[Any, Form]:
        """Its result, and the form in which it took the points."""
        if len(self._attempts) == 1:
            return self._attempts[0][0](rows), self._attempts[0][1]
        errors = []
        for attempt in self._attempts:
            try:
                with warnings.catch_warnings():  # NumPy's complaint about tensors, which its user never passed
                    warnings.filterwarnings("ignore", "__array_wrap__", DeprecationWarning)
                    result = attempt[0](rows)
            except Exception as error:
                errors.append(error)
            else:
                self._attempts = [attempt]
                return result, attempt[1]
        raise errors[0] from errors[1]


def _on_tensors(function: Any, form: Form, rows: Tensor) -> Any:
    return in_any_precision(lambda points: function(form.points(points)), rows)


def _on_arrays(function: Any, form: Form, rows: Tensor) -> Any:
    return function(form.arrays(rows))


def on_rows(function: Any, form: Form, name: str) -> Callable[[Tensor], Tensor]:
    """A function of the points, or a model's `log_prob`, as one from (n, d) rows to a tensor of its own."""
    form = Form(form.library) if is_distribution(function) and form.is_tree else form
    if (
        is_distribution(function)
        and "jax" in sys.modules
        and not isinstance(function, torch.distributions.Distribution)
    ):
        function = partial(_in_jax, function.log_prob)
        call = FirstThatWorks(None, function, form._replace(library="numpy"))
    elif callable(function := getattr(function, "log_prob", function)):
        call = FirstThatWorks(function, function, form)
    else:
        raise TypeError(f"{name} must be a function of the points, not {type(function).__name__}")
    return lambda rows: as_real_tensor(call(rows)[0], name).to(rows.device, copy=True)


def log_densities(values: Tensor, rows: Tensor, name: str) -> Tensor:
    """(n,), in float64. Those of independent coordinates are added up."""
    if values.shape not in (rows.shape[:1], (len(rows), 1), rows.shape):
        raise ValueError(
            f"{name} must give one value per point, but has shape {tuple(values.shape)} for {len(rows)} points"
        )
    return values.double() if values.ndim == 1 else values.double().sum(1)


def _in_jax(function: Any, points: Any) -> Any:
    jax = sys.modules["jax"]
    return function(jax.tree.map(jax.numpy.asarray, points))


def _jax_gradient(log_prob: Any, points: Any) -> Any:
    return _in_jax(sys.modules["jax"].grad(lambda at: log_prob(at).sum()), points)


class Scorer:
    """A model's score, as a function of rows. It pickles if the model does."""

    def __init__(self, model: Any, form: Form, backend: BackendName = "auto", name: str = "score") -> None:
        self._model, self._form, self._backend, self._name = model, form, backend, name
        function, log_prob = score_function(model, backend)
        if is_distribution(model):
            form = Form(form.library) if form.is_tree else form
            is_torch = isinstance(model, torch.distributions.Distribution)
            if not is_torch and "jax" in sys.modules:
                function, form = None, form._replace(library="numpy")
            on_arrays = None if function else partial(_jax_gradient, log_prob)
        elif log_prob is None:
            on_arrays = function
        else:
            on_arrays = partial(_jax_gradient, log_prob) if "jax" in sys.modules else None
        self._call = FirstThatWorks(function, on_arrays, form)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model, "form": tuple(self._form)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_shape" in state:  # the second stored layout
            state = {"model": state["_model"], "form": (None, {"": tuple(state["_shape"])})}
        Scorer.__init__(self, state["model"], Form(*state["form"]))

    def __call__(self, rows: Tensor, *, keeps_graph: bool = True) -> Tensor:
        """For (..., n, d) rows."""
        self.check_model(rows)
        if type(self._model) is GaussBernRBM:  # which is one fused pass
            return self._at_once(rows) if keeps_graph else self._at_once(rows).detach()
        return in_chunks(self._at_once, rows, keeps_graph)

    def check_model(self, rows: Tensor) -> None:
        if is_distribution(self._model):
            points = rows if self._form.is_tree else self._form.points(rows)
            check_distribution(self._model, points, self._name, 1 + points.ndim - rows.ndim)

    def checked(self, rows: Tensor, *, keeps_graph: bool = True) -> Tensor:
        """The same, once the model is seen to treat each row alone."""
        scores = self(rows, keeps_graph=keeps_graph)
        is_sure = is_distribution(self._model) or type(self._model) is GaussBernRBM
        if is_sure or not is_concrete(scores) or _passed.get(id(self._model)) is self._model:
            return scores
        if check_rows_apart(self._at_once, rows, scores, self._name):
            with suppress(TypeError):  # it takes no weak reference
                _passed[id(self._model)] = self._model
        return scores

    def _at_once(self, rows: Tensor) -> Tensor:
        if rows.ndim > 2 and self._form.shapes and not is_distribution(self._model):
            return self._at_once(rows.flatten(0, -2)).view(rows.shape)
        values, form = self._call(rows)
        if is_distribution(values):
            raise TypeError(f"{self._name} returned a distribution, not scores: pass that distribution, such as flow()")
        return form.rows_like(rows, values, self._name).clone()  # it may be a buffer that the next call reuses
