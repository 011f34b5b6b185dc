"""The `stein-ext` command."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import stein_ext as se
from stein_ext._backends import why_not_native


def _demo(options: argparse.Namespace) -> None:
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


def _reproduce(options: argparse.Namespace) -> None:
    from stein_ext.study.command import reproduce  # scipy.stats takes a second to import

    reproduce(options.out, options.trials, options.seed)


def _trials(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 10000, not {text!r}")
    return int(text)


def _device(text: str) -> str:
    try:
        torch.empty(0, device=text)
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0]}") from error
    return text


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 2^63 - 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stein-ext", description=se.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {se.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    demo = commands.add_parser("demo", help="test a true and a perturbed RBM")
    demo.add_argument("--device", type=_device, default="cpu", help="cpu (the default), cuda or cuda:N")
    demo.add_argument("--seed", type=_seed, default=0, help="of the model, the sample and the bootstrap (default 0)")
    demo.set_defaults(run=_demo)
    report = commands.add_parser("info", help="show what was compiled, and what is in use")
    report.set_defaults(run=lambda _: print(se.info()))
    study = commands.add_parser("reproduce", help="run the RBM study of the learned Stein discrepancy")
    size = study.add_mutually_exclusive_group()
    size.add_argument("--trials", type=_trials, default=100, help="per cell of the grid (default 100)")
    size.add_argument(
        "--quick", action="store_const", dest="trials", const=3, help="3 trials per cell, within a minute"
    )
    study.add_argument(
        "--out", type=Path, default=Path("rbm-study"), help="the folder to write to and resume from (default rbm-study)"
    )
    study.add_argument("--seed", type=_seed, default=0, help="of all the trials (default 0)")
    study.set_defaults(run=_reproduce)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, OSError) as error:
        parser.exit(2, f"stein-ext: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return 0
