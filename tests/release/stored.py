"""Every kind of public object that can be stored, and what each must still give when it is opened.

With a release installed, this writes its fixtures, from the folder `tests`: python -m release.stored FOLDER
"""

import argparse
import dataclasses
import json
import pickle
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

import stein_ext as se
from stein_ext.cli import parser
from stein_ext.compat.kgof import KernelSteinTest

DRAWS_FIELDS = "x", "score", "names", "from_stan", "divergences", "dropped_columns"


def weight(x):
    return (1 + x.square().sum(-1)).rsqrt()


def profile(r):
    return (1 + r / 4) ** -2


def two_modes(x):
    return torch.logaddexp(-x.square().sum(-1) / 2, -(x - 6).square().sum(-1) / 2)


def seeded():
    return {"generator": torch.Generator().manual_seed(1)}


def kernels(x):
    fixed = torch.cat([x[:, :2], x[:, :1] * 0], 1)
    return {
        "rbf": se.RBF(),
        "matern": se.Matern52(2.0, preconditioner=[1.0, 2.0, 3.0]),
        "imq": se.IMQ(torch.tensor(1.5), c=2.0, beta=-0.3),
        "radial": se.Radial(profile, 1.5, preconditioner=[1.0, 2.0, 3.0]),
        "linear": se.Linear(c=0.5),
        "resolved linear": se.Linear().resolved(x),
        "whitened": se.Whitened(se.RBF(), covariance="diagonal"),
        "resolved whitened": se.Whitened().resolved(x.cumsum(1)),
        "with a constant column": se.Whitened().resolved(fixed),
        "tilted": se.Tilted(None, weight),
        "sum": se.RBF(1.0) + 2 * se.IMQ() + torch.tensor(0.5) * se.Matern52(),
    }


def modules(x):
    return {
        "mlp": se.MLPCritic(3, (4, 5)).double(),
        "affine": se.AffineCritic.fit(x, torch.rand(()) - x),
        "rbm": se.GaussBernRBM.random(3, 2, coupling=0.7, dtype=torch.float64),
        "binary rbm": se.BernoulliRBM(torch.randn(3, 2).double(), torch.randn(3), torch.randn(2)),
        "ising": se.Ising(torch.rand(()).double().expand(3, 3), torch.randn(3)),
    }


def results(x):
    s, few, plain = 0.1 - x, {"n_resamples": 19}, {"n_resamples": 19, "bootstrap": "rademacher"}
    return {
        "ksd": se.ksd_test(x, s, **plain, **seeded()),
        "multinomial": se.ksd_test(x, s, bootstrap="multinomial", **few, **seeded()),
        "markov": se.ksd_test(x, s, bootstrap="markov", **few, **seeded()),
        "aggregated": se.aggregated_ksd_test(x, s, **plain, **seeded()),
        "linear": se.linear_ksd_test(x, s),
        "incomplete": se.incomplete_ksd_test(x, s, subdiagonals=9, **few, **seeded()),
        "nystrom": se.nystrom_ksd_test(x, s, **plain, **seeded()),
        "fssd": se.fssd_test(x, s, locations=2, **few, **seeded()),
        "lsd": se.lsd_test(x, s, hidden=4, steps=5, **seeded()),
        "affine": se.lsd_test(x, s, critic="affine", **seeded()),
        "identity": se.stein_identity_test(x, s, se.AffineCritic.fit(x.flip(1), s)),
        "relative": se.relative_ksd_test(x, s, 1 - x),
        "modes": se.mode_weight_test(x.view(2, -1, 3), two_modes, **few, **seeded()),
        "discrete": se.discrete_ksd_test((x > 0).double(), se.Ising(torch.zeros(3, 3)), **plain, **seeded()),
    }


def samples(x):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("a.csv", "b.csv", "a_scores.csv", "b_scores.csv")]
        for path, rows in zip(paths, [x[:9], x[9:20], -x[:9], -x[9:20]], strict=True):
            lines = (f"{index},{','.join(map(str, row))}\n" for index, row in enumerate(rows.tolist()))
            path.write_text("index,a,b,c\n" + "".join(lines))
        ragged = se.read_draws(paths[:2], paths[2:])
    return {
        "plain": se.Draws(x[None, :2], -x[None, :2], None),
        "arrays": se.Draws(x[:4].numpy(), -x[:4].numpy(), ("a", "b", "c")),
        "stan": se.read_stan(Path(__file__).parents[1] / "data/stan/normal_diagnostic.csv"),
        "ragged": ragged,
    }


def stored(x):
    records = {
        "report": se.check(x.view(2, -1, 3), log_prob=two_modes, names=list("abc"), divergences=[0, 2], **seeded()),
        "expectation": se.expectation(x.square(), x, -x),
        "compression": se.compress(x, -x, 5),
        "diagnostics": se.ksd_diagnostics(x, -x),
        "terms": se.stein_terms(x[:3], -x[:3]),
        "info": se.info(),
    }
    scores = {
        "from a log density": se.score_from_log_prob(two_modes),
        "on events": se.flatten_events(x[:, None], torch.neg)[1],
    }
    kgof = KernelSteinTest(SimpleNamespace(grad_log=abs), se.RBF(1.0), n_simulate=9)
    raised = se.ResultOverflowError, se.BackendWarning, se.ScalingWarning, se.AutocorrelationWarning
    return {
        "kernels": kernels(x),
        "modules": modules(x),
        "results": results(x),
        "samples": samples(x),
        "records": records,
        "scores": scores,
        "others": {"kgof": kgof, "raised": [kind("a message") for kind in raised]},
    }


def plain(value, x):
    """In tensors and Python's own types. A field that is empty says nothing, and is left out."""
    if isinstance(value, se.Kernel):
        return [repr(value), se.ksd(x, -x, value)]
    if isinstance(value, torch.nn.Module):
        return value((x[:5] > 0).double()).detach()
    if isinstance(value, se.Draws):
        fields = {name: getattr(value, name) for name in DRAWS_FIELDS}
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)} | {"text": str(value)}
    elif hasattr(value, "_asdict"):
        fields = value._asdict()
    elif isinstance(value, dict):
        return {name: plain(each, x) for name, each in value.items()}
    elif isinstance(value, list | tuple):
        return [plain(each, x) for each in value]
    elif isinstance(value, Exception):
        return repr(value)
    elif isinstance(value, KernelSteinTest):
        return torch.as_tensor(value.perform_test(SimpleNamespace(data=x.numpy), True)["sim_stats"])
    elif callable(value):
        return value(x)
    else:
        return torch.as_tensor(value).detach() if getattr(value, "ndim", 0) else value
    filled = {
        name: each for name, each in fields.items() if each is not None and not (type(each) is tuple and not each)
    }
    return {"class": type(value).__name__.strip("_").removesuffix("WithRoom")} | plain(filled, x)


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
    """Of the ops that the manual lists."""
    names = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("stein_ext::")}
    public = sorted(name for name in names if name[0] != "_" and not name.endswith("_backward"))
    return {name: str(getattr(torch.ops.stein_ext, name).default._schema) for name in public}


def write(folder):
    torch.manual_seed(0)
    x = torch.randn(120, 3, dtype=torch.float64)
    objects = stored(x)
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    torch.save(objects, folder / "objects.pt")
    states = {name: module.state_dict() for name, module in objects["modules"].items()}
    torch.save({"x": x, "states": states, "behaviour": plain(objects, x)}, folder / "expected.pt")
    (folder / "surface.json").write_text(json.dumps({"schemas": schemas(), "flags": flags()}) + "\n")


if __name__ == "__main__":
    from release import stored as by_its_name  # which is how a pickle must name the functions above

    by_its_name.write(Path(sys.argv[1]))
