"""Runs the study, or what is left of it, and writes its results."""

import importlib.util
import sys
from pathlib import Path

from tqdm import tqdm

from stein_ext.study import files, report, trials


def reproduce(folder: Path, trials_per_cell: int, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    batches, progress_file = trials.plan(trials_per_cell), folder / "progress.json"
    outcomes = files.load_progress(progress_file, seed, batches)
    left = [batch for batch in batches if not outcomes.get(batch.key)]
    if len(left) < len(batches):
        print(f"Resuming from {progress_file}: {len(left)} of {len(batches)} batches are left.", file=sys.stderr)
    try:
        done = len(batches) - len(left)
        for batch in tqdm(left, "RBM study", len(batches), unit="batch", initial=done, disable=None):
            outcomes[batch.key] = trials.run(batch, seed)
            files.save_progress(progress_file, seed, outcomes)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the study.", file=sys.stderr)
        raise
    rows = report.rates(batches, outcomes)
    files.write_whole(folder / "rates.csv", report.as_csv(rows))
    print(f"{report.as_table(rows)}\n\nWrote {folder / 'rates.csv'}")
    if importlib.util.find_spec("matplotlib") is None:
        print("The figure needs matplotlib: install it, and the same command draws it at once.", file=sys.stderr)
        return
    files.write_whole(folder / "rates.png", report.as_png(rows))
    print(f"Wrote {folder / 'rates.png'}")
