"""`check`'s sizes and tolerance on fresh fits of real models, against long NUTS runs. It needs NumPyro and statsmodels.

python benchmarks/sizes.py FOLDER [SEED]. The fits are kept in FOLDER. MODELS is a pattern for the models' names.
"""

import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpyro
import real_models
import torch
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import stein_ext as se

GUIDES = {
    "mean-field": autoguide.AutoNormal,
    "full-rank": autoguide.AutoMultivariateNormal,
    "Laplace": autoguide.AutoLaplaceApproximation,
}
STAGES = {"mean-field": (100, 400, 20_000), "full-rank": (200, 1000, 20_000), "Laplace": (600, 20_000)}
RIGHT_RUNS, FUNNELS, TOLERANCE = 8, 40, 0.2
Model = Callable[[], None]


def nuts(model: Model, key: Any, chains: int, draws: int, acceptance: float) -> se.Draws:
    options = {"num_warmup": 1000, "num_samples": draws, "num_chains": chains, "chain_method": "vectorized"}
    mcmc = MCMC(NUTS(model, target_accept_prob=acceptance), progress_bar=False, **options)
    mcmc.run(key)
    return se.from_numpyro(mcmc)


def runs_of(draws: se.Draws, length: int = 1000) -> Iterator[dict[str, Any]]:
    """Each four chains."""
    for first in range(0, len(draws.lengths), 4):
        yield {"x": draws.x[first : first + 4, :length].clone(), "divergences": draws.divergences[first : first + 4]}


def approximations(model: Model, key: Any) -> Iterator[tuple[str, se.Draws]]:
    for name, guide in GUIDES.items():
        rate = numpyro.optim.Adam(lambda step: 0.02 / (1 + step / 1000) ** 1.2)
        svi = SVI(model, guide(model), rate, Trace_ELBO(1 if name == "Laplace" else 4))
        advance = jax.jit(
            lambda state, n, svi=svi: jax.lax.fori_loop(0, n, lambda _, s: svi.stable_update(s)[0], state)
        )
        state, done = svi.init(key), 0
        for steps in STAGES[name]:
            state, done = advance(state, steps - done), steps
            try:
                yield f"{name}, {steps} steps", se.from_numpyro(svi, svi.get_params(state))
            except ValueError as error:  # as where the Hessian is not yet definite
                print(f"  {name}, {steps} steps: {str(error)[:80]}")


def fitted(model: Model, seed: int) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(seed), 3)
    reference = nuts(model, keys[0], 4, 10_000, 0.95).rows
    fits = {f"NUTS {k}": run for k, run in enumerate(runs_of(nuts(model, keys[1], 4 * RIGHT_RUNS, 1000, 0.9)))}
    fits["short chains"] = {"x": fits["NUTS 0"]["x"][:, :50]}
    fits |= {name: {"x": draws.x} for name, draws in approximations(model, keys[2])}
    return {"mean": reference.mean(0), "sd": reference.std(0), "fits": fits}


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path)


def live(model: Model) -> se.Draws:
    """Any draws of the model, for its names and its log density."""
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO())
    return se.from_numpyro(svi, svi.get_params(svi.init(jax.random.key(0))))


def tally(report: se.Report, shifts: list[float], scales: list[float]) -> Counter[str]:
    counts = Counter[str]()

    def count(name: str, is_so: bool) -> None:
        counts.update({f"{name}, of": 1, name: int(is_so)})

    for each, shift, scale in zip(report.parameters, shifts, scales, strict=True):
        (low, high), (least, most) = each.shift_interval, each.scale_interval
        count("withheld", math.isnan(each.shift))
        count("withheld", math.isnan(each.scale))
        if math.isinf(high - low) and math.isfinite(min(abs(low), abs(high))):
            count("true bounds", low - 0.05 <= shift <= high + 0.05)
        elif abs(shift) >= 1 and not math.isnan(each.shift):
            count("larger shifts within a factor of 2", 0.5 <= each.shift / shift <= 2)
        elif not math.isnan(each.shift):
            count("shifts within 0.15", abs(each.shift - shift) <= 0.15)
        if (least == 0) != math.isinf(most):
            count("true bounds", least / 1.05 <= scale <= most * 1.05)
        elif not math.isnan(each.scale):
            count("scales within 15%", abs(each.scale / scale - 1) <= 0.15)
    worst = max(*map(abs, shifts), *(abs(math.log(scale)) for scale in scales))
    if not 0.1 < worst < 0.3:
        count("passes, within 0.1" if worst <= 0.1 else "passes, 0.3 or more off", report.passed)
    return counts


def described(counts: Counter[str]) -> str:
    names = sorted(name for name in counts if not name.endswith(", of"))
    return "; ".join(f"{name} {counts[name]}/{counts[f'{name}, of']}" for name in names)


def main(folder: Path, seed: int) -> None:
    totals, pattern = {"arrays": Counter[str](), "model": Counter[str]()}, os.environ.get("MODELS", "")
    for name, model in real_models.models().items():
        if not re.search(pattern, name):
            continue
        known, own = kept(folder / f"{name} {seed}.pt", partial(fitted, model, seed)), live(model)
        counts = {source: Counter[str]() for source in totals}
        for title, fit in known["fits"].items():
            draws = se.Draws(**fit, score=own.model, names=own.names, log_prob=own.log_prob)
            shifts = ((draws.rows.mean(0) - known["mean"]) / known["sd"]).tolist()
            for source, given in ("arrays", se.Draws(**fit, score=draws.score)), ("model", draws):
                report = se.check(given, tolerance=TOLERANCE, modes=False)
                counts[source].update(tally(report, shifts, (draws.rows.std(0) / known["sd"]).tolist()))
                if title.startswith("NUTS"):
                    counts[source].update(
                        {"right runs that pass, of": 1, "right runs that pass": se.check(given, modes=False).passed}
                    )
        for source, each in counts.items():
            totals[source].update(each)
            print(f"{name:11}{source:7}{described(each)}", flush=True)
    for source, each in totals.items():
        print(f"{'all':11}{source:7}{described(each)}")
    if re.search(pattern, "funnel"):
        centred, key = partial(real_models.schools, True), jax.random.key(seed)
        runs = kept(folder / f"funnel {seed}.pt", lambda: list(runs_of(nuts(centred, key, 4 * FUNNELS, 1000, 0.8))))
        model = live(centred).model
        verdicts = Counter(se.check(se.Draws(**run, score=model), modes=False).verdict for run in runs)
        print(f"Centred eight schools: {dict(verdicts)}")


if __name__ == "__main__":
    numpyro.enable_x64()
    torch.manual_seed(seed := int(sys.argv[2]) if sys.argv[2:] else 0)
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    main(folder, seed)
