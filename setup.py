"""Builds the native module with ninja. docs/install.md lists the switches."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
CSRC = ROOT / "csrc"
# Top-level, so that Python started in the checkout still finds the installed build.
MODULE = "_stein_ext_native"
FAILURE_NOTE = "stein_ext/_build_failure.txt"

AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
X86_TARGETS = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"]}
DEFAULT_ARCHITECTURES = "8.0;9.0"
# As torch spells them. The longer names come first, since they contain the shorter.
NAMED_ARCHITECTURES = {
    "Kepler+Tesla": "3.7",
    "Maxwell+Tegra": "5.3",
    "Volta+Tegra": "7.2",
    "Ampere+Tegra": "8.7",
    "Blackwell+Tegra": "11.0",
    "Kepler": "3.5",
    "Maxwell": "5.0;5.2",
    "Pascal": "6.0;6.1",
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0;8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0;10.3;12.0;12.1",
}


class BuildError(Exception):
    pass


def flags_from(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def output_of(command: list[str], stdin: str = "") -> str:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        print(done.stdout + done.stderr, file=sys.stderr)
        raise BuildError(f"{Path(command[0]).name} failed: {reason_in(done.stdout + done.stderr)}")
    return done.stdout + done.stderr


def reason_in(log: str) -> str:
    """A compiler's first errors say why. What follows them is mostly their consequences."""
    errors = dict.fromkeys(re.findall(r"^.*\b(?:error|fatal)\s*:.*", log, re.MULTILINE | re.IGNORECASE))
    return "\n".join(list(errors)[:3])[:2000] or log.strip()[-2000:]


def requested_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST, or else this machine's cards, or else the defaults; as '90' or '90a'."""
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if text in ("", "native"):
        try:
            text = output_of(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
        except BuildError:
            text = DEFAULT_ARCHITECTURES
    for name, numbers in NAMED_ARCHITECTURES.items():
        text = text.replace(name, numbers)
    names = set(re.split(r"[;,\s]+", text.replace("+PTX", "").strip(";, \n")))
    for name in names:
        if not re.fullmatch(r"\d+\.\d[a-z]?", name):
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has the unknown entry {name!r}")
    return sorted((name.replace(".", "") for name in names), key=number_of)


def number_of(architecture: str) -> int:
    return int(architecture.rstrip("af"))


@dataclass
class Toolkit:
    nvcc: str
    version: str
    architectures: list[str]
    with_ptx: list[int]
    runtime: Path

    @classmethod
    def find(cls) -> "Toolkit":
        home = os.environ.get("CUDA_HOME")
        nvcc = shutil.which("nvcc", path=home and f"{home}/bin")
        nvcc = nvcc or (None if home else shutil.which("/usr/local/cuda/bin/nvcc"))
        if not nvcc:
            raise BuildError("nvcc was not found")
        # nvcc may be a wrapper script, so its own path says nothing about the toolkit's.
        plan = output_of([nvcc, "--dryrun", "unused.o"])
        folders = re.findall(r'-L"?([^"\s]+)', plan)
        runtimes = [path for folder in folders if (path := Path(folder, "libcudart_static.a")).exists()]
        if not runtimes:
            raise BuildError(f"the toolkit of {nvcc} has no libcudart_static.a")
        known = [int(number) for number in re.findall(r"\d+", output_of([nvcc, "--list-gpu-code"]))]
        # A card that the toolkit does not list runs from the PTX of the nearest before it.
        requested = requested_architectures()
        nearest = {
            name: max((each for each in known if each < number_of(name)), default=number_of(name))
            for name in requested
            if number_of(name) not in known
        }
        wanted = [str(nearest.get(name, name)) for name in requested]
        architectures = [name for name in dict.fromkeys(wanted) if number_of(name) >= 75]
        if not architectures:
            raise BuildError(f"the kernels need compute capability 7.5 or more, not sm_{wanted[-1]}")
        version = re.findall(r"release ([\d.]+)", output_of([nvcc, "--version"]))[0]
        portable = {number for number in (*nearest.values(), number_of(architectures[-1])) if number >= 75}
        return cls(nvcc, version, architectures, sorted(portable), runtimes[0])

    def flags(self) -> list[str]:
        codes = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in self.architectures]
        return [*codes, *(f"-gencode=arch=compute_{number},code=compute_{number}" for number in self.with_ptx)]

    def describe(self) -> str:
        codes = ", ".join(f"sm_{name}" for name in self.architectures)
        return f"CUDA {self.version} for {codes}, and PTX for newer cards"


def run_ninja(folder: Path, steps: dict[str, tuple[list[str], list[str]]]) -> None:
    """Make each output, from its inputs and its command."""
    lines = ["rule run", "  command = $line", "  description = $out", "  depfile = $out.d", "  deps = gcc"]
    for output, (inputs, command) in steps.items():
        lines += [f"build {output}: run {' '.join(inputs)}", "  line = " + shlex.join(command).replace("$", "$$")]
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    jobs = ["-j", os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)]
    ninja = [found] if (found := shutil.which("ninja")) else [sys.executable, "-m", "ninja"]
    print(output_of([*ninja, "-C", str(folder), *jobs]))


def compile_module(folder: Path, toolkit: Toolkit | None, cuda_note: str) -> Path:
    compiler = flags_from("CXX", "c++")
    output_of([*compiler, "--version"])
    on_x86 = platform.machine() in ("x86_64", "AMD64")
    switches = {"CPU": True, "X86": on_x86, "CUDA": toolkit is not None}
    info = "".join(f"#define STEIN_WITH_{name} {int(on)}\n" for name, on in switches.items())
    info += f"#define STEIN_CUDA_BUILD {json.dumps(cuda_note)}\n"
    header = folder / "build_info.h"
    if not header.exists() or header.read_text(encoding="utf-8") != info:
        header.write_text(info, encoding="utf-8")

    steps: dict[str, tuple[list[str], list[str]]] = {}

    def add(name: str, source: Path, command: list[str]) -> None:
        common = ["-std=c++17", f"-I{CSRC}", "-MD", "-MF", f"{name}.o.d", "-c", str(source), "-o", f"{name}.o"]
        steps[f"{name}.o"] = [], [*command, *common]

    extra = flags_from("STEIN_EXT_CXXFLAGS")
    host = [*compiler, "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"]
    headers = ["-I.", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]]
    add("bindings", CSRC / "bindings.cpp", [*host, *headers, *extra])
    # The portable target comes first: the linker keeps the first copy of a library's inline function.
    for target, flags in {"portable": [], **(X86_TARGETS if on_x86 else {})}.items():
        tuning = ["-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", *flags]
        for source in sorted(CSRC.glob("cpu/*.cpp")):
            add(f"{target}_{source.stem}", source, [*host, *tuning, f"-DSTEIN_TARGET={target}", *extra])
    libraries = []
    if toolkit:
        device = [
            toolkit.nvcc,
            "-O3",
            "-DSTEIN_TARGET=cuda",
            "-Xcompiler=-fPIC,-fno-strict-aliasing,-fvisibility=hidden,-Wall,-Wextra",
        ]
        if "CXX" in os.environ:  # the compiler is its last program: past a launcher such as ccache, and short of flags
            device += ["-ccbin", [word for word in compiler if shutil.which(word)][-1]]
        for source in sorted(CSRC.glob("cuda/*.cu")):
            add(f"cuda_{source.stem}", source, [*device, *toolkit.flags(), *flags_from("STEIN_EXT_NVCCFLAGS")])
        libraries = [str(toolkit.runtime), "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]
    if sys.platform == "darwin":
        libraries += ["-undefined", "dynamic_lookup"]
    objects = list(steps)
    steps["module.so"] = objects, [*compiler, "-shared", *objects, *extra, *libraries, "-o", "module.so"]
    run_ninja(folder, steps)
    return folder / "module.so"


def build_module(folder: Path, cuda: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if cuda == "0":
        return compile_module(folder, None, "it was built with STEIN_EXT_CUDA=0")
    try:
        toolkit = Toolkit.find()
        return compile_module(folder, toolkit, toolkit.describe())
    except BuildError as error:
        if cuda == "1":
            raise
        print(f"stein_ext: building without CUDA: {error}", file=sys.stderr)
        return compile_module(folder, None, f"it was built without CUDA: {error}")


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        cuda = os.environ.get("STEIN_EXT_CUDA", "auto")
        if cuda not in ("auto", "0", "1"):
            raise SystemExit(f"STEIN_EXT_CUDA must be auto, 0 or 1, not {cuda!r}")
        destination = Path(self.get_ext_fullpath(MODULE))
        note = (ROOT if self.editable_mode else Path(self.build_lib)) / FAILURE_NOTE
        # An editable install imports the copy in the checkout, which must not outlive a failed build.
        for stale in destination, note, *[ROOT / destination.name] * self.editable_mode:
            stale.parent.mkdir(parents=True, exist_ok=True)
            stale.unlink(missing_ok=True)
        try:
            shutil.copy(build_module(Path(os.environ.get("STEIN_EXT_BUILD_DIR", self.build_temp)), cuda), destination)
        except BuildError as error:
            if cuda != "auto":
                raise SystemExit(f"stein_ext: {error}") from error
            # pip hides a successful build's output, so the package repeats this when it is used.
            print(f"stein_ext: installing the torch backend alone: {error}", file=sys.stderr)
            note.write_text(str(error), encoding="utf-8")


setup(ext_modules=[Extension(MODULE, sources=[], optional=True)], cmdclass={"build_ext": NinjaBuild})
