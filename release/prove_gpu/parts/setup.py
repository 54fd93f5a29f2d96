"""Installs what is missing from the carried wheels, loads the shim, and describes the machine."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys

from ..facts import publish
from ..part import ROOT, settings, table, write
from ..wheels import unpack_missing

PACKAGES = ("torch", "ucc-rs", "megatron-core", "libucx-cu13", "libucx-cu12", "pytest")


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def output_of(*command: str) -> str:
    if not shutil.which(command[0]):
        return f"unknown, as {command[0]} is missing"
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    return "; ".join(done.stdout.splitlines()) if done.returncode == 0 else "unknown"


def main() -> None:
    rows: list[tuple[str, str]] = []

    def note(name: str, value: object) -> None:
        rows.append((name, str(value)))
        write(table(["", "Found"], rows))

    note("Machine", f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores")
    note("Checkout", output_of("git", "describe", "--always", "--dirty"))
    note("Python", f"{platform.python_version()}, {sys.executable}")
    note(
        "Unpacked from `dist`", ", ".join(unpack_missing(ROOT / "dist", settings().site)) or "none"
    )
    note("Packages", ", ".join(f"{name} {version(name)}" for name in PACKAGES if version(name)))
    if importlib.util.find_spec("ucc_rs") is None:
        sys.exit("ucc_rs is not installed, and `dist` has no wheel of it. `make wheel` builds one.")

    import torch

    import ucc_rs
    from harness import fake_gpu
    from ucc_rs._loader import load_shim

    note("ucc_rs", ucc_rs.__path__[0])
    if settings().is_stand_in:
        if not (fake_gpu.CUDA_HEADERS / "cuda.h").is_file():
            sys.exit("The stand-in needs cuda.h, which `make dependencies` installs.")
        fake_gpu.build()
        note("GPUs", "none: the fake device stands in for two")
        count = 2
    else:
        query = "--query-gpu=name,memory.total,driver_version,compute_mode"
        note("GPUs, driver, mode", output_of("nvidia-smi", query, "--format=csv,noheader"))
        if not torch.cuda.is_available():
            sys.exit("PyTorch sees no GPU. ARGS=--stand-in runs on the fake device.")
        count = torch.cuda.device_count()
        note("PyTorch sees", f"{count} of {torch.cuda.get_device_name()}")
        note("CUDA", torch.version.cuda)
    note("Shim", load_shim().__file__)
    publish("gpu_count", count)


if __name__ == "__main__":
    main()
