"""`stein-ext check`."""

import argparse
import importlib
import json

import torch

import stein_ext as se
from stein_ext._util.files import write_picture, write_whole
from stein_ext.cli.inputs import read_sample


def check(options: argparse.Namespace) -> int:
    if options.plot:
        importlib.import_module("stein_ext.plot")  # so that a missing matplotlib is said at once
    draws, _ = read_sample(options, [options.html, options.plot])
    generator = torch.Generator().manual_seed(options.seed)
    report = se.check(draws, alpha=options.alpha, tolerance=options.tolerance, generator=generator)
    if options.html:
        write_whole(options.html, report.to_html().encode())
    if options.plot:
        write_picture(options.plot, report.plot())
    print(json.dumps(report.to_dict()) if options.json else report)
    return int(options.fail_on_reject and not report.passed)
