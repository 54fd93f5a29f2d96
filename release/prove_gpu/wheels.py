"""Installs carried wheels by unpacking them, which needs neither pip nor a network."""

import importlib
import importlib.metadata
import zipfile
from pathlib import Path


def unpack_missing(dist: Path, site: Path) -> list[str]:
    """Unpacks each wheel under `dist` that is not installed, and returns their file names."""
    unpacked = []
    for wheel in sorted(dist.rglob("*.whl")):
        try:
            importlib.metadata.distribution(wheel.name.partition("-")[0])
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            unpacked.append(wheel.name)
    importlib.invalidate_caches()
    return unpacked
