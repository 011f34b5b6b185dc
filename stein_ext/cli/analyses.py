"""`stein-ext ksd`, `test` and `thin`."""

import argparse
import csv
import io
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import stein_ext as se
from stein_ext._util.files import write_picture, write_whole
from stein_ext._util.run import Run
from stein_ext._util.warn import recorded
from stein_ext.build_info import why_not_native
from stein_ext.cli.inputs import read_sample
from stein_ext.cli.streamed import Streamed
from stein_ext.gof import SCORE_TESTS
from stein_ext.kernels import as_kernel
from stein_ext.kernels.default import kernel_for
from stein_ext.sketching.approximation import approximate
from stein_ext.sketching.curve import prefix_estimates
from stein_ext.sketching.features import Rows
from stein_ext.sketching.sources import InMemory, Source

KERNELS = {"imq": se.IMQ, "rbf": se.RBF, "matern52": se.Matern52}
TESTS = {name: entry.run for name, entry in SCORE_TESTS.items() if entry.takes("kernel")}


class Report(NamedTuple):
    text: str
    fields: dict[str, Any]
    draw: Callable[[Any], object]  # on matplotlib axes
    kernel: Any
    points: Any = None  # for --out


def ksd(draws: se.Draws, kernel: se.Kernel | None, options: argparse.Namespace) -> Report:
    x, kernel = draws.rows, as_kernel(kernel).resolved(draws, backend=options.backend)
    measure = se.cumulative_ksd if options.plot else se.ksd
    curve = measure(draws, kernel=kernel, backend=options.backend, progress=options.progress).view(-1)
    value = curve[-1].item()
    text = _ksd_text(f"{value:.10g}", *x.shape, kernel=kernel)
    return Report(text, {"ksd": value}, lambda ax: se.plot.cumulative_ksd(curve, ax=ax), kernel)


def approximate_ksd(source: Source, kernel: se.Kernel | None, options: argparse.Namespace) -> Report:
    kernel = source.resolved(as_kernel(kernel))
    estimate = approximate(source, kernel, options.rtol, torch.Generator().manual_seed(options.seed))
    fields = {"ksd": estimate.value.item(), "error": estimate.error.item()}
    text = _ksd_text(str(estimate), source.n, source.like.shape[1], kernel=kernel)
    return Report(text, fields, lambda ax: se.plot._draw_curve(ax, *prefix_estimates(source, kernel)), kernel)


def _ksd_text(value: str, *shape: int, kernel: se.Kernel) -> str:
    return f"KSD: {value}\n  points     {shape[0]:,} in {shape[1]:,} dimensions\n  kernel     {kernel}"


def test(draws: se.Draws, kernel: se.Kernel | None, options: argparse.Namespace) -> Report:
    entry, generator = SCORE_TESTS[options.method], torch.Generator().manual_seed(options.seed)
    settings = entry.options(
        alpha=options.alpha, backend=options.backend, generator=generator, progress=options.progress
    )
    if (options.plot or options.resamples) and not entry.takes("n_resamples"):
        raise ValueError(f"the {options.method} test does not resample, so it takes neither --plot nor --resamples")
    settings |= {"n_resamples": options.resamples} if options.resamples else {}
    if entry.takes("bootstrap"):
        settings |= {"bootstrap": options.bootstrap or "auto", "flip_probability": options.flip_probability}
    elif options.bootstrap or options.flip_probability is not None:
        raise ValueError(
            f"--bootstrap and --flip-probability belong to --method ksd, aggregated or nystrom, not to {options.method}"
        )
    result = entry.run(draws, kernel=kernel, **settings)
    fields = {
        name: getattr(result, name)
        for name in ("statistic", "pvalue", "reject", "inconclusive", "alpha", "method", "notes")
    }
    fields |= result.details() | {"warnings": result.warnings}
    return Report(str(result), fields, lambda ax: se.plot.null_distribution(result, ax=ax), result.kernel)


def thin(draws: se.Draws, kernel: se.Kernel | None, options: argparse.Namespace) -> Report:
    m = options.points or min(100, len(draws.rows))
    settings, weights = {"m": m, "kernel": kernel, "backend": options.backend, "progress": options.progress}, None
    if options.weights or options.weights_out:
        if options.passes:
            raise ValueError("--passes belongs to plain thinning: --weights equal makes its own")
        chosen, weights = se.compress(draws, weights=options.weights or "simplex", **settings)
    else:
        chosen = se.thin(draws, passes=options.passes, **settings)
    with recorded(silently=True):  # as the selection has found it
        kernel = kernel_for(kernel, draws.rows, draws.scores, options.backend)
    if isinstance(kernel, se.Whitened) and not (options.whiten or options.json):  # stdout holds only the rows
        print(f"stein-ext: the sample is badly scaled, so the kernel is {kernel}", file=sys.stderr)
    indices = options.places[chosen.cpu()].tolist()

    def draw(ax: Any) -> None:
        se.plot.thinned(draws, chosen, ax=ax)

    fields = {"indices": indices} | ({} if weights is None else {"weights": weights.tolist()})
    text = "\n".join(" ".join(map(str, row)) for row in zip(*fields.values(), strict=True))
    return Report(text, fields, draw, kernel, draws.rows[chosen])


def _spread(source: Source, is_full: bool) -> Tensor:
    """The covariance, or its diagonal, in one pass."""
    centre, sums, squares = None, source.like.new_zeros(()).double(), source.like.new_zeros(()).double()
    for chunk in source.chunks():
        centre = chunk.x.double().mean(0) if centre is None else centre
        x = chunk.x - centre
        sums, squares = sums + x.sum(0), squares + (x.T @ x if is_full else x.square().sum(0))
    return (squares - (sums.outer(sums) if is_full else sums.square()) / source.n) / (source.n - 1)


def _kernel(source: Source, options: argparse.Namespace) -> se.Kernel | None:
    """None leaves the choice to the analysis."""
    if options.whiten is None and not (options.kernel or options.bandwidth or options.preconditioner):
        return None
    metric = None
    if options.preconditioner:
        if options.whiten:
            raise ValueError("--whiten already measures distances in the sample's spread: leave out --preconditioner")
        if source.n < 2:
            raise ValueError("--preconditioner needs at least 2 points")
        metric = _spread(source, options.preconditioner == "covariance")
    kernel = KERNELS[options.kernel or "imq"](options.bandwidth or "median", preconditioner=metric)
    return se.Whitened(kernel) if options.whiten else kernel


def _as_file(points: np.ndarray, names: tuple[str, ...] | None, suffix: str) -> bytes:
    if suffix.lower() == ".npy":
        np.save(binary := io.BytesIO(), points)
        return binary.getvalue()
    # A spreadsheet would run a name that begins like a formula.
    header = [[f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in names]] if names else []
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([*header, *points.tolist()])
    return text.getvalue().encode()


def run(options: argparse.Namespace) -> int:
    if options.backend == "native" and (reason := why_not_native(torch.device(options.device))):
        raise ValueError(f"--backend native is not available: {reason}")
    axes = se.plot.detached_axes() if options.plot else None
    messages: list[str] = []

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in messages:
            messages.append(str(message))
            print(f"stein-ext: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", se.AutocorrelationWarning)
        warnings.simplefilter("always", se.ScalingWarning)
        warnings.showwarning = show_warning
        outputs = [options.plot, options.out, options.weights_out]
        source: Source
        if options.rtol and (streamed := Streamed.of(options, outputs)):
            source, chains = streamed, streamed.chains
        else:
            draws, options.places = read_sample(options, outputs)
            dtype = getattr(torch, options.dtype) if options.dtype else None
            draws, how = (
                draws._mapped(lambda values: values.to(options.device, dtype)),
                Run(options.backend, options.progress),
            )
            source, chains = InMemory(Rows(draws.rows, draws.scores, draws.weights), how), len(draws.lengths)
        kernel = _kernel(source, options)
        report = approximate_ksd(source, kernel, options) if options.rtol else options.analysis(draws, kernel, options)
    common: dict[str, Any] = {"n": source.n, "d": source.like.shape[1], "chains": chains}
    common["kernel"] = options.kernel or "imq"
    common |= {"bandwidth": report.kernel.bandwidth, "whitened": isinstance(report.kernel, se.Whitened)}
    if options.out:
        write_whole(options.out, _as_file(report.points.cpu().numpy(), draws.names, options.out.suffix))
    if path := options.weights_out:
        table = np.array(list(zip(report.fields["indices"], report.fields["weights"], strict=True)), object)
        write_whole(
            path,
            _as_file(table, ("index", "weight"), ".csv")
            if path.suffix.lower() == ".csv"
            else _as_file(table[:, 1].astype(float), None, ".npy"),
        )
    if axes is not None:
        report.draw(axes)
        write_picture(options.plot, axes.figure)
    # Last, so that a reader who stops listening loses no file.
    common["warnings"] = list(dict.fromkeys([*report.fields.get("warnings", ()), *messages]))
    print(json.dumps(report.fields | common) if options.json else report.text)
    return int(any(map(report.fields.get, ("reject", "inconclusive"))) and options.fail_on_reject)
