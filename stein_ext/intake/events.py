"""Points that have a shape."""

from typing import Any

from torch import Tensor

from stein_ext._util.inputs import as_count, as_real_tensor
from stein_ext.draws.form import Form, library_of
from stein_ext.draws.functions import Scorer
from stein_ext.models import is_model
from stein_ext.types import Points, Score


def flatten_events(x: Points, score: Score, *, event_dims: int | None = None) -> tuple[Tensor, Any]:
    """Points that have a shape, such as images, as rows; and their score, in a form that takes and gives such rows.

    Pass the pair on to any function. Each point takes up the last `event_dims` dimensions of `x`: by default all
    but the first. A `Distribution` with such an `event_shape` needs none of this.

    - `x`: An array of such points.

    >>> images = torch.ones(200, 1, 8, 8)
    >>> x, score = flatten_events(images, lambda images: -images)
    >>> x.shape, ksd(x, score, IMQ(1.0)).shape
    (torch.Size([200, 64]), torch.Size([]))
    """
    points = as_real_tensor(x, "x")
    event_dims = max(1, points.ndim - 1) if event_dims is None else as_count(event_dims, "event_dims")
    if event_dims >= points.ndim:
        raise ValueError(f"x must have a dimension of rows before each point's {event_dims}, not {tuple(points.shape)}")
    form, rows = Form(library_of(x), {"": tuple(points.shape[-event_dims:])}), points.flatten(-event_dims)
    return rows, Scorer(score, form) if is_model(score) else form.rows_like(rows, score, "score")
