"""Adds compiled shims to a wheel: one for the PyTorch of each environment, on the Python of each.

Usage: add_shims.py WHEEL ENVIRONMENT...
"""

import os
import shutil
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


def main(wheel: Path, environments: list[Path]) -> None:
    pythons = [environment / "bin" / "python" for environment in environments]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _run_wheel("unpack", wheel, "--dest", scratch / "unpacked")
        [content] = (scratch / "unpacked").iterdir()
        # The shims are made from the wheel's own sources, by the wheel's own code.
        variables = {**os.environ, "PYTHONPATH": str(content), "PYTHONDONTWRITEBYTECODE": "1"}
        for with_torch, python in product(pythons, pythons):
            target = subprocess.check_output([python, "-c", _ASK_PYTHON], text=True)
            arguments = [*target.strip().split(" ", 1), str(scratch / "build")]
            subprocess.run([with_torch, "-c", _COMPILE, *arguments], env=variables, check=True)
            shutil.rmtree(scratch / "build")
        _run_wheel("pack", content, "--dest-dir", wheel.parent)


def _run_wheel(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *words], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
