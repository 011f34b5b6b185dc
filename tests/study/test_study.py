import csv
import json
import multiprocessing
import threading
import time

import pytest
from cases import DATA

from stein_ext import cli
from stein_ext.study import report, trials

SMALL_PLAN = [
    trials.Batch(name, 6, 4, sigma, 0, 2) for name, sigma in [("poster", 0.0), ("poster", 2.0), ("published", 0.0)]
]

SAVED = DATA / "release/ac52456/progress.json"


@pytest.fixture
def small_plan(monkeypatch):
    monkeypatch.setattr(trials, "plan", lambda _: SMALL_PLAN)
    return SMALL_PLAN


def test_the_plan_is_the_posters_36_configurations():
    poster = [batch for batch in trials.plan(25) if batch.protocol == "poster"]
    assert len({(batch.d, batch.sigma) for batch in poster}) * len(trials.PENALTIES) == 36
    assert sum(batch.trials for batch in poster) == 12 * 25


@pytest.mark.exhaustive
def test_an_interrupted_run_resumes_to_the_same_files(small_plan, tmp_path, monkeypatch, capsys, threads):
    whole, broken = (["reproduce", "--out", str(tmp_path / name)] for name in ("whole", "broken"))
    threads(2)
    assert cli.main(whole) == 0
    threads(1)  # in this process, where the interruption can be staged
    run, ran = trials.run, []

    def interrupted_once(batch, seed):
        ran.append(batch)
        if len(ran) == 2:
            raise KeyboardInterrupt
        return run(batch, seed)

    monkeypatch.setattr(trials, "run", interrupted_once)
    assert cli.main(broken) == 130
    assert cli.main(broken) == 0
    assert ran == [*small_plan[:2], *small_plan[1:]]
    assert "2 of 3 batches are left" in capsys.readouterr().err
    text = (tmp_path / "whole" / "rates.csv").read_text()
    assert text == (tmp_path / "broken" / "rates.csv").read_text()
    assert {
        row["rate"] for row in csv.DictReader(text.splitlines()) if (row["sigma"], row["test"]) == ("2.0", "ksd")
    } == {"1.0"}
    assert (tmp_path / "broken" / "rates.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "cannot be resumed"),
        (lambda text: json.dumps(json.loads(text) | {"seed": 7}), "--seed 7"),
        (lambda text: json.dumps(json.loads(text) | {"format": 9}), "its format is 9"),
        (lambda text: text.replace('"ksd": [', '"ksd": [0.5, ', 1), "does not hold 2 p-values"),
    ],
)
def test_progress_that_does_not_fit_is_refused_and_kept(small_plan, tmp_path, capsys, change, message):
    path, text = tmp_path / "progress.json", change(SAVED.read_text())
    path.write_text(text)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["reproduce", "--out", str(tmp_path)])
    assert message in capsys.readouterr().err
    assert path.read_text() == text


def test_rates_and_their_intervals():
    batches = [trials.Batch("poster", 6, 4, 0.0, first, 5) for first in (0, 5)]
    (row,) = report.rates(batches, {batch.key: {"ksd": [0.1, 0.11, 0.5, 0.6, 0.9]} for batch in batches})
    assert (row.trials, row.rejections, row.rate, row.low, row.high) == (10, 2, 0.2, 0.0567, 0.5098)


@pytest.mark.exhaustive
def test_a_killed_worker_is_an_error_and_the_next_run_resumes(small_plan, tmp_path, capsys, threads):
    def kill_a_worker():
        while not (workers := multiprocessing.active_children()):
            time.sleep(0.01)
        time.sleep(0.3)
        workers[0].kill()

    threads(2)
    threading.Thread(target=kill_a_worker, daemon=True).start()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["reproduce", "--out", str(tmp_path)])
    assert "a worker was killed" in capsys.readouterr().err
    threads(1)
    assert cli.main(["reproduce", "--out", str(tmp_path)]) == 0
