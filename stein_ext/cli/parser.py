"""The command's arguments and help."""

import argparse
from pathlib import Path

import stein_ext as se
from stein_ext.cli import analyses, values
from stein_ext.cli.check import check
from stein_ext.cli.demo import demo

_EXIT_CODES = """exit codes:
  0    done, whatever the verdict
  1    the model was rejected, or a check did not pass, with --fail-on-reject
  2    bad arguments or input, too little memory, or any other failure
  130  interrupted"""
_EXAMPLES = """examples:
  stein-ext {0} draws.csv --scores scores.csv
  stein-ext {0} run.npz                            (with the arrays x and score)
  stein-ext {0} diagnostic_1.csv diagnostic_2.csv  (CmdStan's diagnostic_file)

"""


def _reproduce(options: argparse.Namespace) -> None:
    from stein_ext.study.command import reproduce  # scipy.stats takes a second to import

    reproduce(options.out, options.trials, options.seed)


def _add_command(commands: argparse._SubParsersAction, name: str, summary: str, plot: str) -> argparse.ArgumentParser:
    """One that reads a sample."""
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        usage="%(prog)s FILE [FILE ...] [--scores FILE [FILE ...]] [options]",
        epilog=_EXAMPLES.format(name) + _EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = command.add_argument_group("input").add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help=".npy, .npz, .nc, text or a diagnostic file")
    add("--scores", nargs="+", action="extend", type=Path, metavar="FILE", help="the gradients of the log density")
    add("--burn-in", type=values.integer(0), default=0, metavar="N", help="drop the first N draws of each chain")
    add("--array", metavar="NAME", help="the points in a .npz archive (default x)")
    add("--scores-array", metavar="NAME", help="the scores in a .npz archive (default score)")
    add = command.add_argument_group("for text that is ambiguous").add_argument
    add("--delimiter", type=values.delimiter, metavar="MARK", help="',', ';', '|', tab or space")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--index", action=argparse.BooleanOptionalAction, help="whether the first column names the rows")
    command.add_argument("--seed", type=values.integer(0), default=0, help="of whatever is random (default 0)")
    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--plot", type=values.output(".png", ".svg", ".pdf"), metavar="FILE", help=f"draw {plot}: .png, .svg or .pdf")
    return command


def _add_analysis(commands: argparse._SubParsersAction, name: str, summary: str, plot: str) -> argparse.ArgumentParser:
    """One that also takes a kernel."""
    command = _add_command(commands, name, summary, plot)
    command.set_defaults(run=analyses.run, analysis=getattr(analyses, name), out=None, weights_out=None, rtol=None)
    add = command.add_argument_group("computation").add_argument
    add("--kernel", type=str.lower, choices=analyses.KERNELS, help="(default imq)")
    add("--bandwidth", type=values.bandwidth, metavar="H", help="a number, or median (the default)")
    add("--preconditioner", choices=["variance", "covariance"], help="measure distances in the sample's own spread")
    add(
        "--whiten",
        action=argparse.BooleanOptionalAction,
        help="work in the sample's own units (default: in test and thin, if it is badly scaled and no kernel is named)",
    )
    add("--dtype", choices=["float32", "float64"], help="float32 is twice as fast (default: the file's)")
    add("--device", type=values.device, default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--backend", choices=["auto", "native", "torch"], default="auto", help="(default auto)")
    add("--progress", action=argparse.BooleanOptionalAction, help="(default: on a terminal, after a second)")
    return command


def build() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stein-ext", description=se.__doc__, epilog=_EXIT_CODES, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {se.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    report = _add_command(commands, "check", "check whether a sampler is right, and where it is wrong", "the report")
    report.set_defaults(run=check)
    add = report.add_argument
    add("--html", type=values.output(".html", ".htm"), metavar="FILE", help="write the report as a page")
    add("--alpha", type=float, default=0.05, help="the level (default 0.05)")
    add("--tolerance", type=float, metavar="T", help="pass if every |shift| and |log scale| is shown to be within T")
    add("--fail-on-reject", action="store_true", help="exit with 1 on any verdict but a pass")

    measure = _add_analysis(commands, "ksd", "measure a sample's kernel Stein discrepancy", "the KSD of each prefix")
    add = measure.add_argument
    add("--rtol", type=values.positive, metavar="R", help="estimate it to this relative error, in linear time")

    add = _add_analysis(commands, "test", "test whether a sample fits the model", "the null distribution").add_argument
    add("--method", choices=analyses.TESTS, default="ksd", help="(default ksd)")
    add(
        "--bootstrap",
        choices=["auto", "rademacher", "multinomial", "markov"],
        help="auto, the default, finds the rows that move together",
    )
    add("--flip-probability", type=float, metavar="P", help="of the markov bootstrap (default: from the chains)")
    add("--resamples", "--n-resamples", type=values.integer(1), metavar="N", help="(default 1000; nystrom 500)")
    add("--alpha", type=float, default=0.05, help="the level (default 0.05)")
    add(
        "--fail-on-reject",
        action="store_true",
        help="exit with 1 if the model is rejected, or the test is inconclusive",
    )

    add = _add_analysis(commands, "thin", "choose the rows that best represent the model", "the choice").add_argument
    add("-m", "--points", type=values.integer(1), metavar="M", help="how many (default 100, or n if that is less)")
    add("--out", type=values.output(".csv", ".npy"), metavar="FILE", help="write the chosen points: .csv or .npy")
    add("--passes", type=values.integer(0), default=0, metavar="N", help="of swaps, which lower the KSD (default 0)")
    add("--weights", choices=["equal", "simplex", "signed"], help="choose weights too, and print each after its row")
    add("--weights-out", type=values.output(".csv", ".npy"), metavar="FILE", help="write them (default kind: simplex)")

    show = commands.add_parser("demo", help="test a true and a perturbed RBM")
    show.add_argument("--device", type=values.device, default="cpu", help="cpu (the default), cuda or cuda:N")
    show.add_argument("--seed", type=values.integer(0), default=0, help="of the model and the draws (default 0)")
    show.set_defaults(run=demo)

    report = commands.add_parser("info", help="show what was compiled, and what is in use")
    report.set_defaults(run=lambda _: print(se.info()))

    study = commands.add_parser("reproduce", help="run the RBM study of the learned Stein discrepancy")
    size = study.add_mutually_exclusive_group()
    size.add_argument("--trials", type=values.integer(1, 10_000), default=100, help="per cell (default 100)")
    size.add_argument("--quick", action="store_const", dest="trials", const=3, help="3 per cell, within a minute")
    study.add_argument(
        "--out", type=Path, default=Path("rbm-study"), help="the folder to write to and resume from (default rbm-study)"
    )
    study.add_argument("--seed", type=values.integer(0), default=0, help="of all the trials (default 0)")
    study.set_defaults(run=_reproduce)
    return parser
