"""`target` runs a test on every backend, instruction set and device; `device` on every device."""

import zlib
from collections import defaultdict
from dataclasses import dataclass

import emulator
import pytest
import torch
from hypothesis import HealthCheck, settings

import stein_ext as se
from stein_ext._backends import planning

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CPU_TARGETS = ["torch", "portable", "avx2", "avx512"]
GPU_TARGETS = ["cuda", "cuda-torch"]
MOST_QUICK_CASES = 24
WIDEST = se.info().instruction_set


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    backend: str

    def __call__(self, function, *arguments, **options):
        """Call with the tensors on the device, and return the result on the CPU."""
        arguments = [self._moved(value) for value in arguments]
        options = {name: self._moved(value) for name, value in options.items()}
        result = function(*arguments, backend=self.backend, **options)
        if isinstance(result, tuple):
            return type(result)(*(value.cpu() for value in result))
        if isinstance(result, torch.Tensor):
            assert result.device.type == self.device
            return result.cpu()
        return result

    def _moved(self, value):
        return value.to(self.device) if isinstance(value, torch.Tensor | torch.nn.Module) else value


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case, the emulator, and the slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: run only with --exhaustive")
    config.addinivalue_line("markers", "large: too much work for the emulator")
    config.addinivalue_line("markers", "native: about the compiled kernels alone")
    config.addinivalue_line("markers", "emulated: about the emulator alone")
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_generate_tests(metafunc):
    def parameters(names, repeats=()):
        return [
            pytest.param(
                name, marks=pytest.mark.gpu if "cuda" in name else pytest.mark.exhaustive if name in repeats else ()
            )
            for name in names
        ]

    chosen = any(mark.args[0] == "target" for mark in metafunc.definition.iter_markers("parametrize"))
    if "target" in metafunc.fixturenames and not chosen:
        names = [*CPU_TARGETS, *GPU_TARGETS]
        if not metafunc.definition.get_closest_marker("large"):
            names.append("emulator")
        if metafunc.definition.get_closest_marker("native"):
            names = [name for name in names if "torch" not in name]
        if metafunc.definition.get_closest_marker("emulated"):
            names = ["emulator"]
        # Outside the ops' own tests, the other instruction sets repeat what those have shown.
        is_of_ops = metafunc.definition.path.parent.name in ("_ops", "_backends")
        repeats = [] if is_of_ops else [name for name in CPU_TARGETS[1:] if name != WIDEST]
        metafunc.parametrize("target", parameters(names, repeats), indirect=True)
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", parameters(["cpu", "cuda"]))


def is_exhaustive(item):
    """The emulator counts too, since its build alone takes minutes."""
    target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    return item.get_closest_marker("exhaustive") or target == "emulator" or "emulate" in item.fixturenames


def quick_cases(items):
    """Those that can run here, and of a test with many cases only some, which are the same in every run."""
    by_test = defaultdict(list)
    for item in items:
        if not is_exhaustive(item) and (torch.cuda.is_available() or not item.get_closest_marker("gpu")):
            by_test[item.path, item.originalname].append(item)
    ranked = (sorted(cases, key=lambda item: zlib.crc32(item.name.encode())) for cases in by_test.values())
    return {item for cases in ranked for item in cases[:MOST_QUICK_CASES]}


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        kept = quick_cases(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def emulate(monkeypatch):
    """Makes CPU tensors run on the emulated CUDA kernels, or on the given ones."""
    if reason := emulator.unavailable():
        pytest.skip(reason)
    return lambda kernels=None: monkeypatch.setattr(planning, "_native", lambda _: kernels or emulator.kernels())


@pytest.fixture
def target(request, monkeypatch):
    name = request.param
    if name == "emulator":
        request.getfixturevalue("emulate")()
    elif name in CPU_TARGETS[1:]:
        if name != "portable" and name not in se.info().available_instruction_sets:
            pytest.skip(f"this processor has no {name}")
        monkeypatch.setenv("STEIN_EXT_ISA", name)
    return Target(name, "cuda" if "cuda" in name else "cpu", "torch" if "torch" in name else "native")


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for the rest of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
