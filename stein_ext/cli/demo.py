"""`stein-ext demo`."""

import argparse
import time

import torch

import stein_ext as se
from stein_ext.build_info import why_not_native


def demo(options: argparse.Namespace) -> None:
    device = torch.device(options.device)
    n, d, hidden, std = 2000, 50, 40, 0.04
    generator = torch.Generator().manual_seed(options.seed)
    model = se.GaussBernRBM.random(d, hidden, generator=generator, device=device)
    x = model.sample(n, burn_in=200, generator=generator)
    print(f"Drew {n:,} points from a Gaussian-Bernoulli RBM with {d} visible and {hidden} hidden units.")
    reason = why_not_native(device)
    candidates = {"The true RBM": model, f"Its weights perturbed by {std}": model.perturbed(std, generator=generator)}
    for title, candidate in candidates.items():
        start = time.perf_counter()
        result = se.ksd_test(x, candidate, generator=generator)
        print(f"\n{title}\n{result}\n  {'time':<10} {time.perf_counter() - start:.3f} s")
    report = se.info()
    where = report.cuda if device.type == "cuda" else f"{report.instruction_set}, {report.threads} threads"
    print(f"\nbackend: torch ({reason})" if reason else f"\nbackend: native ({where})")
