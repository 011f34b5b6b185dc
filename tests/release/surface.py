"""What a release promises: its names, signatures, op schemas and flags, its values, and its stored objects.

Run with that release installed, this writes the fixtures: python tests/release/surface.py FOLDER
"""

import argparse
import importlib
import inspect
import json
import pickle
import pkgutil
import sys
from pathlib import Path

import torch

import stein_ext as se
from stein_ext import cli
from stein_ext.cli import parser
from stein_ext.study import trials

SMALL_PLAN = [trials.Batch("poster", 6, 4, 0.0, 0, 2), trials.Batch("poster", 6, 4, 2.0, 0, 2)]
SMALL_PLAN.append(trials.Batch("published", 6, 4, 0.0, 0, 2))


def parameters(function):
    def shown(default):
        return None if default is inspect.Parameter.empty else getattr(default, "__name__", repr(default))

    return [
        [each.name, each.kind.name, shown(each.default)] for each in inspect.signature(function).parameters.values()
    ]


def callables(module):
    """The parameters of the module's own functions and classes, and of their methods."""
    found = {}
    for name, value in vars(module).items():
        is_own = getattr(value, "__module__", None) == module.__name__ or name in getattr(module, "__all__", ())
        if name.startswith("_") or not is_own or not (inspect.isfunction(value) or inspect.isclass(value)):
            continue
        if value.__module__.startswith("stein_ext"):
            found[name] = [] if inspect.isclass(value) and issubclass(value, Exception) else parameters(value)
            for method, member in vars(value).items() if inspect.isclass(value) else ():
                if not method.startswith("_") and (inspect.isfunction(member) or isinstance(member, classmethod)):
                    found[f"{name}.{method}"] = parameters(getattr(value, method))
    return found


def flags():
    commands = next(action for action in parser.build()._actions if isinstance(action, argparse._SubParsersAction))
    return {
        name: {
            flag: {"nargs": action.nargs, "choices": action.choices and list(action.choices)}
            for action in command._actions
            for flag in action.option_strings
        }
        for name, command in commands.choices.items()
    }


def schemas():
    names = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("stein_ext::")}
    return {name: str(getattr(torch.ops.stein_ext, name).default._schema) for name in sorted(names) if name[0] != "_"}


def results(x):
    """One of each kind of result, on a round sample."""

    def seeded():
        return {"generator": torch.Generator().manual_seed(1)}

    s, few = 0.1 - x, {"n_resamples": 19}
    return {
        "ksd": se.ksd_test(x, s, **few, **seeded()),
        "multinomial": se.ksd_test(x, s, bootstrap="multinomial", **few, **seeded()),
        "markov": se.ksd_test(x, s, bootstrap="markov", **few, **seeded()),
        "aggregated": se.aggregated_ksd_test(x, s, **few, **seeded()),
        "linear": se.linear_ksd_test(x, s),
        "incomplete": se.incomplete_ksd_test(x, s, subdiagonals=9, **few, **seeded()),
        "nystrom": se.nystrom_ksd_test(x, s, **few, **seeded()),
        "fssd": se.fssd_test(x, s, locations=2, **few, **seeded()),
        "lsd": se.lsd_test(x, s, hidden=4, steps=5, **seeded()),
        "affine": se.lsd_test(x, s, critic="affine", **seeded()),
        "identity": se.stein_identity_test(x, s, se.AffineCritic.fit(x.flip(1), s)),
    }


def stored(x):
    kernels = [se.RBF(), se.Matern52(2.0, preconditioner=[1.0, 2.0, 3.0]), se.IMQ(torch.tensor(1.5), c=2.0, beta=-0.3)]
    modules = {"mlp": se.MLPCritic(3, (4, 5)).double(), "affine": se.AffineCritic.fit(x, 1 - x)}
    modules["rbm"] = se.GaussBernRBM.random(3, 2, coupling=0.7, dtype=torch.float64)
    tuples = [se.ksd_diagnostics(x, -x), se.stein_terms(x[:3], -x[:3]), se.Draws(x[None, :2], -x[None, :2], None)]
    return {"kernels": kernels, "modules": modules, "results": results(x), "tuples": tuples}


def behaviour(objects, x):
    """What the stored objects give, in plain values and tensors."""
    return {
        "kernels": [[repr(kernel), se.ksd(x, -x, kernel)] for kernel in objects["kernels"]],
        "modules": {name: module(x[:5]).detach() for name, module in objects["modules"].items()},
        "results": {name: str(result) for name, result in objects["results"].items()},
        "tuples": [[type(each).__name__, each[0]] for each in objects["tuples"]],
    }


def write(folder):
    names = [each.name for each in pkgutil.walk_packages(se.__path__, "stein_ext.") if "._" not in each.name]
    modules = {name: callables(importlib.import_module(name)) for name in ["stein_ext", *names]}
    attributes = {name for name, value in vars(se).items() if inspect.ismodule(value) and value.__name__ in modules}
    attributes -= {"cli", "study"}  # which only this file's imports have loaded
    surface = {"modules": modules, "attributes": sorted(attributes), "schemas": schemas(), "flags": flags()}
    (folder / "surface.json").write_text(json.dumps(surface) + "\n")

    torch.manual_seed(0)
    x = torch.randn(120, 3, dtype=torch.float64)
    objects = stored(x)
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    torch.save(objects, folder / "objects.pt")
    states = {name: module.state_dict() for name, module in objects["modules"].items()}
    torch.save({"x": x, "states": states, "behaviour": behaviour(objects, x)}, folder / "expected.pt")

    trials.plan = lambda _: SMALL_PLAN
    cli.main(["reproduce", "--out", str(folder)])
    (folder / "rates.png").unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
