"""Runs the study, or what is left of it, and writes its results."""

import importlib.util
import multiprocessing
import signal
import sys
from collections.abc import Generator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from stein_ext._util.files import write_whole
from stein_ext.study import files, report, trials

_MOST_WORKERS = 8  # each holds its own copy of torch


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops them


def _run(batches: list[trials.Batch], seed: int) -> Generator[dict[str, list[float]], None, None]:
    """A batch's operations are too small for threads to share, so each thread becomes a process."""
    run = partial(trials.run, seed=seed)
    workers = min(torch.get_num_threads(), len(batches), _MOST_WORKERS)
    if workers <= 1:
        yield from map(run, batches)
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        try:
            for future in [pool.submit(run, batch) for batch in batches]:
                yield future.result()
        except BrokenProcessPool as error:
            cause = "a worker was killed, perhaps for lack of memory. The same command resumes the study"
            raise ChildProcessError(cause) from error
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()


def reproduce(folder: Path, trials_per_cell: int, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    batches, progress_file = trials.plan(trials_per_cell), folder / "progress.json"
    outcomes = files.load_progress(progress_file, seed, batches)
    left = [batch for batch in batches if not outcomes.get(batch.key)]
    if len(left) < len(batches):
        print(f"Resuming from {progress_file}: {len(left)} of {len(batches)} batches are left.", file=sys.stderr)
    try:
        done = len(batches) - len(left)
        with closing(_run(left, seed)) as results:
            for batch in tqdm(left, "RBM study", len(batches), unit="batch", initial=done, disable=None):
                outcomes[batch.key] = next(results)
                files.save_progress(progress_file, seed, outcomes)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the study.", file=sys.stderr)
        raise
    rows = report.rates(batches, outcomes)
    write_whole(folder / "rates.csv", report.as_csv(rows))
    print(f"{report.as_table(rows)}\n\nWrote {folder / 'rates.csv'}")
    if importlib.util.find_spec("matplotlib") is None:
        print("The figure needs matplotlib: install it, and the same command draws it at once.", file=sys.stderr)
        return
    write_whole(folder / "rates.png", report.as_png(rows))
    print(f"Wrote {folder / 'rates.png'}")
