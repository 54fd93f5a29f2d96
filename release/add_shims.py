"""Adds compiled shims to a wheel: one for the PyTorch of each environment, on the Python of each.

Usage: add_shims.py WHEEL WORKSPACES ENVIRONMENT...

WORKSPACES keeps the object files, and may hold those of `make develop` already.
"""

import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

_ASK_PYTHON = "import sysconfig as s; print(s.get_config_var('SOABI'), s.get_path('include'))"
_COMPILE = """
import subprocess, sys
from pathlib import Path
from ucc_rs._loader import SHIPPED, compiler, identity

abi, include, workspace = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
built = compiler.compile_shim(workspace, log=workspace / "log", python_include=include)
SHIPPED.mkdir(exist_ok=True)
shipped = SHIPPED / identity.shim_name(python_abi=abi)
subprocess.run(["strip", "--strip-unneeded", "-o", shipped, built], check=True)
print("Added", shipped.name)
"""


def main(wheel: Path, workspaces: Path, environments: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _run_wheel("unpack", wheel, "--dest", scratch / "unpacked")
        [content] = (scratch / "unpacked").iterdir()
        # With --strip, maturin would compile the library again.
        subprocess.run(["strip", content / "ucc_rs" / "_native.abi3.so"], check=True)
        # The shims are made from the wheel's own sources, by the wheel's own code.
        variables = {**os.environ, "PYTHONPATH": str(content), "PYTHONDONTWRITEBYTECODE": "1"}
        for torch, python in product(environments, environments):
            target = subprocess.check_output([python / "bin/python", "-c", _ASK_PYTHON], text=True)
            workspace = torch.name if torch == python else f"{torch.name}-on-{python.name}"
            arguments = [*target.strip().split(" ", 1), str(workspaces / workspace)]
            command = [str(torch / "bin/python"), "-c", _COMPILE, *arguments]
            subprocess.run(command, env=variables, check=True)
        _run_wheel("pack", content, "--dest-dir", wheel.parent)


def _run_wheel(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *words], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [Path(name) for name in sys.argv[3:]])
