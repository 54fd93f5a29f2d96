"""What the first parts find out for the later ones."""

import json
from typing import Any

from .part import settings, skip


def publish(name: str, value: object) -> None:
    (settings().scratch / f"{name}.json").write_text(json.dumps(value))


def _read(name: str) -> Any:
    path = settings().scratch / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def gpu_count() -> int:
    """A part cannot ask CUDA itself, because its ranks could then not be forked."""
    count: int = _read("gpu_count")
    return count


def nccl_variables() -> list[dict[str, str]] | None:
    """For each of two ranks, the environment in which NCCL works, or None if there is none."""
    variables: list[dict[str, str]] | None = _read("nccl_variables")
    return variables


def need_nccl_variables() -> list[dict[str, str]]:
    return nccl_variables() or skip("NCCL does not run between two ranks here.")
