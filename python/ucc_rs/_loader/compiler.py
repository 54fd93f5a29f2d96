"""Compiles the shim's sources against the running PyTorch, with CMake."""

import importlib
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from .. import _native
from .._torch_version import REQUIREMENT, is_too_old
from .errors import ShimError

_SOURCES = Path(__file__).parent.parent / "_cpp"
# Each job parses PyTorch's headers, which takes over 1 GiB.
_MAX_JOBS = 4


def read_sources() -> dict[str, bytes]:
    """Every file that the shim is made from, by relative path."""
    if not (_SOURCES / "generated" / "bridge.h").is_file():
        raise _cannot_build(f"its sources are missing from {_SOURCES}. Reinstall ucc-rs.")
    files = (path for path in _SOURCES.rglob("*") if path.is_file())
    return {str(path.relative_to(_SOURCES)): path.read_bytes() for path in files}


def compile_shim(
    workspace: Path,
    *,
    log: Path,
    warnings_as_errors: bool = False,
    python_include: Path | None = None,
    target: str = "_shim",
) -> Path:
    """Build in `workspace`, reusing what an earlier build left there, and return the library.

    The `target` "ucc_rs" is the library for C++ programs.
    """
    source, build = workspace.absolute() / "source", workspace.absolute() / "build"
    torch_root = Path(torch.__file__).parent
    torch_include, python_include = _torch_include(torch_root), python_include or _python_include()
    environment = {**os.environ, "CXX": _compiler()}
    cmake = _tool("cmake", "CMAKE_BIN_DIR")
    configure = [
        *(cmake, "-S", str(source), "-B", str(build), "-G", "Ninja"),
        f"-DCMAKE_MAKE_PROGRAM={_tool('ninja', 'BIN_DIR')}",
        f"-DTORCH_ROOT={torch_root}",
        f"-DTORCH_INCLUDE={torch_include}",
        f"-DPYTHON_INCLUDE={python_include}",
        f"-DBRIDGE_DIR={source / 'generated'}",
        f"-DNATIVE_LIBRARY={_native.__file__}",
        # A workspace keeps this once it is set, because a change would compile everything again.
        *(["-DUCC_RS_WERROR=ON"] if warnings_as_errors else []),
    ]
    jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS)
    _mirror_sources(source)

    transcript = ""
    build_target = [cmake, "--build", str(build), "--target", target, "--parallel", str(jobs)]
    for command in (configure, build_target):
        result = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
        transcript += f"$ {shlex.join(command)}\n{result.stdout}\n"
        if result.returncode != 0:
            break
    # Written at the end, so that a rank that retries and is killed leaves the last log whole.
    log.write_text(transcript, encoding="utf-8")
    if result.returncode != 0:
        raise _cannot_build(
            f"the build with {environment['CXX']} failed. It needs a C++20 compiler, which CXX "
            f"selects. The log is {log}, and its first error is:\n{_first_error(result.stdout)}"
        )
    return build / ("_shim.so" if target == "_shim" else f"lib{target}.so")


def _cannot_build(reason: str) -> ShimError:
    return ShimError(f"cannot build the ucc_rs shim for PyTorch {torch.__version__}: {reason}")


def _torch_include(root: Path) -> Path:
    if is_too_old(torch.__version__):
        raise _cannot_build(REQUIREMENT)
    # conda-forge moves the headers to the prefix, above lib/python3.x/site-packages.
    for folder in (root, *root.parents[3:4]):
        if (folder / "include/torch/csrc/distributed/c10d/Backend.hpp").is_file():
            return folder / "include"
    raise _cannot_build(
        f"PyTorch's C++ headers are missing from {root / 'include'}. "
        "Install a PyTorch package that has them."
    )


def _python_include() -> Path:
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").is_file():
        raise _cannot_build(
            f"the Python headers are missing: there is no Python.h in {include}. "
            "Install python3-dev (Debian, Ubuntu) or python3-devel (Red Hat, SUSE)."
        )
    return include


def _compiler() -> str:
    """The compiler's command line, as CMake reads it from CXX."""
    if chosen := os.environ.get("CXX", "").strip():
        if shutil.which(chosen) or shutil.which(chosen.split()[0]):
            return chosen
        raise _cannot_build(
            f"CXX names the C++ compiler {chosen!r}, which was not found. Correct or unset CXX."
        )
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return found
    raise _cannot_build(
        "there is no C++ compiler (c++, g++ or clang++) on PATH. Install one, or name it in CXX."
    )


def _tool(name: str, folder_attribute: str) -> str:
    """A program from the Python package of the same name, which need not be on PATH."""
    try:
        folder = getattr(importlib.import_module(name), folder_attribute)
    except (ImportError, AttributeError):
        folder = None
    found = shutil.which(name, path=folder) or shutil.which(name)
    if found is None:
        raise _cannot_build(f"{name} was not found. Run `pip install {name}`.")
    return found


def _mirror_sources(mirror: Path) -> None:
    """Copy only what differs: a reinstall touches every file, and Ninja goes by file times."""
    sources = read_sources()
    for path in list(mirror.rglob("*")):
        if path.is_file() and str(path.relative_to(mirror)) not in sources:
            path.unlink()
    for name, content in sources.items():
        path = mirror / name
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _first_error(output: str) -> str:
    lines = output.splitlines()
    marks = ("error:", "CMake Error")
    starts = (index for index, line in enumerate(lines) if any(mark in line for mark in marks))
    start = next(starts, max(len(lines) - 6, 0))
    return "\n".join(f"    {line[:300]}" for line in lines[start : start + 6])
