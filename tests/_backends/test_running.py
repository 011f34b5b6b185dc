"""Threads, signals, terminals, and machines without the compiled module."""

import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch

import stein_ext as se
from stein_ext import cli
from stein_ext._backends import launcher, loader, planning
from stein_ext._backends.problem import Call
from stein_ext._backends.twin import Twin
from stein_ext._util import progress as _progress


def python(program, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | environment, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.large
@pytest.mark.native
@pytest.mark.filterwarnings("ignore::stein_ext.AutocorrelationWarning")  # a burn-in is dependence
def test_the_same_bits_at_any_thread_count(target, threads, monkeypatch):
    monkeypatch.setattr(launcher, "_CPU_THREAD_WORK", 2e7)
    x, s = oracle.sample(1700, 9, torch.float32)
    x[:30] *= 100
    kernel, model = se.Matern52(preconditioner=oracle.preconditioner("dense", 9)), se.GaussBernRBM.random(9, 7)
    weights = torch.rand(1700)

    def results(count):
        threads(count)
        for bootstrap in "auto", "rademacher", "multinomial":
            options = {"n_resamples": 20, "bootstrap": bootstrap, "generator": torch.Generator().manual_seed(1)}
            yield target(se.ksd_test, x, s, **options).null_distribution
        yield target(se.ksd_squared, x.double(), s.double(), kernel, weights=weights)
        yield target(se.cumulative_ksd, x.double(), s.double())
        yield target(se.stein_matvec, x, s, s, se.RBF())
        yield target(se.GaussBernRBM.score, model, x)

    expected = list(results(1))
    for count in 3, 8:
        assert all(torch.equal(a, b) for a, b in zip(results(count), expected, strict=True))


@pytest.mark.large
def test_the_floating_point_mode_is_unchanged(target):
    target(se.ksd, *oracle.sample(500, 2))
    smallest = float("5e-324")
    assert (smallest * 1).hex() != (0.0).hex()
    assert (torch.ones(200_000, dtype=torch.int64).view(torch.float64) * 1).view(torch.int64).all()


@pytest.mark.large
@pytest.mark.exhaustive
def test_ctrl_c_stops_a_long_call_and_the_next_is_right(target):
    x = torch.randn(4_000_000, 2)
    small = oracle.sample(50, 2)
    expected = target(se.ksd, *small)
    timer = threading.Timer(0.7, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            target(se.ksd, x, x, se.Matern52(1.0), progress=False)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, handler)
    assert torch.equal(target(se.ksd, *small), expected)


def test_calls_from_several_python_threads(device):
    samples = [[value.to(device) for value in oracle.sample(300 + 50 * i, 1 + 9 * i)] for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda sample: se.ksd(*sample).item(), samples * 3))
    assert got == [se.ksd(*sample).item() for sample in samples] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_forked_workers_and_the_thread_limit():
    program = """
import os, torch, stein_ext as se
torch.set_num_threads(1)
x = torch.randn(3, 2000, 4)
count = lambda: len(os.listdir("/proc/self/task"))
before = count(); se.ksd(x[0], -x[0]); assert count() == before
torch.set_num_threads(3)
expected = [se.ksd(row, -row).item() for row in x]
loader = torch.utils.data.DataLoader(
    x, num_workers=2, multiprocessing_context="fork", timeout=60, collate_fn=lambda b: se.ksd(b[0], -b[0]).item()
)
print(list(loader) == expected)"""
    assert python(program).stdout == "True\n"


@pytest.mark.exhaustive
def test_no_compiler_and_no_home_are_needed():
    program = "import stein_ext as se; print(se.ksd([0.0], [0.0], se.RBF(0.5), backend='native').item())"
    assert python(program, PATH="", HOME=os.devnull).stdout == "2.0\n"


def test_without_the_native_module_it_warns_once_and_works():
    program = """
import sys, warnings; sys.modules["_stein_ext_native"] = None; warnings.simplefilter("always")
import stein_ext as se
print(se.ksd([0.0], [0.0], se.RBF(0.5)).item(), se.ksd([0.0, 1.0], [0.0, 1.0]).item() > 0, se.info().native)
try: se.ksd([0.0], [0.0], se.RBF(0.5), backend="native")
except RuntimeError as error: print(error)"""
    done = python(program)
    assert done.stdout.startswith("2.0 True False\nbackend='native' is not available: the native module cannot be")
    assert done.stderr.count("slower torch backend, because the native module cannot be imported") == 1


def test_a_device_without_kernels_gets_the_twin():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert isinstance(planning.plan(Call("row sums", torch.empty(1, 9, 2, device="meta"), "auto")), Twin)
    assert "no native kernels for the device meta" in str(caught[0].message)


def test_the_instruction_set_can_be_forced(monkeypatch):
    for name in loader.instruction_sets():
        monkeypatch.setenv("STEIN_EXT_ISA", name)
        assert se.info().instruction_set == name
    monkeypatch.setenv("STEIN_EXT_ISA", "mmx")
    with pytest.raises(ValueError, match=r"STEIN_EXT_ISA is 'mmx'.*portable"):
        se.ksd([0.0, 1.0], torch.neg)


@pytest.mark.parametrize("function", [se.ksd, se.stein_gram, se.ksd_test])
def test_progress_runs_to_the_end(target, capsys, function):
    target(function, *oracle.sample(40, 2), progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"), [(True, None, True), (False, None, False), (True, False, False)]
)
def test_progress_appears_by_itself_on_a_terminal_alone(capsys, monkeypatch, terminal, progress, shown):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    se.ksd(*oracle.sample(5000, 2), progress=progress)  # a small call is over before it could report
    assert ("KSD" in capsys.readouterr().err) == shown


def test_the_demo(device, capsys):
    assert cli.main(["demo", "--device", device]) == 0
    true, perturbed = capsys.readouterr().out.split("perturbed")
    assert "p-value" in true
    assert "reject the model" in perturbed
    assert "backend: native" in perturbed


def test_the_info_command(capsys):
    assert cli.main(["info"]) == 0
    assert se.info().instruction_set in capsys.readouterr().out
    assert se.info().cuda_available or se.info().cuda.startswith("not in use: ")
