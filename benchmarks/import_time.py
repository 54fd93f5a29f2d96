"""Times what ucc_rs adds to `import torch`: finding, loading and running its entry point.

The whole import varies by far more than that, so each process times PyTorch's own function for
entry points, which it would otherwise run at the end of the import.
"""

import os
import statistics
import subprocess
import sys

RUNS = 7
TARGET_MS = 5

_PROGRAM = """
import time
began = time.perf_counter()
import torch
imported = time.perf_counter()
torch._import_device_backends()
print(imported - began, time.perf_counter() - imported)
"""
# PyTorch searches all packages for entry points whether or not we have one.
_WITHOUT_OURS = """
import importlib.metadata as metadata
search = metadata.entry_points
metadata.entry_points = lambda **only: [each for each in search(**only) if each.name != "ucc_rs"]
"""


def median_ms(program: str, switch: str) -> list[float]:
    variables = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "UCC_RS_REPLACE_GLOO": switch}
    command = [sys.executable, "-c", program]
    rows = [subprocess.check_output(command, env=variables).split() for _ in range(RUNS)]
    return [1000 * statistics.median(map(float, column)) for column in zip(*rows, strict=True)]


def main() -> None:
    whole, search = median_ms(_WITHOUT_OURS + _PROGRAM, "")
    print(f"import torch takes {whole:.0f} ms, and {search:.1f} ms to search for entry points.")
    added = median_ms(_PROGRAM, "")[1] - search
    print(f"With the variable unset we add {added:.1f} ms. The target is under {TARGET_MS}.")
    print(f"With UCC_RS_REPLACE_GLOO=1 we add {median_ms(_PROGRAM, '1')[1] - search:.1f} ms.")


if __name__ == "__main__":
    main()
