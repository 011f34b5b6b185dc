"""The study's saved progress."""

import json
from pathlib import Path

from stein_ext._util.files import write_whole
from stein_ext.study.trials import Batch

Outcomes = dict[str, dict[str, list[float]]]  # p-values, by the batch's key and then the test
_FORMAT = 1


def save_progress(path: Path, seed: int, outcomes: Outcomes) -> None:
    write_whole(path, json.dumps({"format": _FORMAT, "seed": seed, "pvalues": outcomes}).encode())


def load_progress(path: Path, seed: int, batches: list[Batch]) -> Outcomes:
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != _FORMAT:
            raise ValueError(f"its format is {saved['format']!r}, not {_FORMAT}")
        saved_seed, outcomes = saved["seed"], dict(saved["pvalues"])
        for batch in batches:
            for test, pvalues in outcomes.get(batch.key, {}).items():
                if len(pvalues) != batch.trials or not all(0 <= pvalue <= 1 for pvalue in pvalues):
                    raise ValueError(f"{test!r} of {batch.key!r} does not hold {batch.trials} p-values")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be resumed ({error!r}): move it away, or choose another --out") from error
    if saved_seed != seed:
        raise ValueError(f"{path} holds a run with --seed {saved_seed}: pass that seed, or choose another --out")
    return outcomes
