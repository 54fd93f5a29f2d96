"""The CMake package for C++ programs: a header, the backend as a library, and the Rust library."""

import hashlib
import struct
from pathlib import Path

import torch

from .. import _native
from .cache import ensure_entry, shim_path, write_library
from .compiler import compile_shim, read_sources

_HEADER = "include/ucc_rs/backend.h"
_CONFIG = "ucc_rs-config.cmake"

# Of 64-bit ELF, as `man 5 elf` has them.
_SHT_DYNSYM = 11
_STB_WEAK = 2
_SYMBOL_SIZE = 24


def ensure_package(workspace: Path | None = None) -> Path:
    """The package's folder in the cache, built now if need be. See `cache.ensure_built`."""
    rust_library = Path(_native.__file__)
    rust_code = rust_library.read_bytes()

    def locate() -> Path:
        # Unlike a shim, the package holds the Rust library and the path of PyTorch.
        digest = hashlib.sha256(rust_code + bytes(Path(torch.__file__))).hexdigest()
        shim = shim_path()
        return shim.with_name(f"{shim.stem}-cmake-{digest[:16]}")

    def build(scratch: Path, log: Path) -> Path:
        library = compile_shim(workspace or scratch, log=log, target="ucc_rs")
        package = scratch / "package"
        (package / _HEADER).parent.mkdir(parents=True)
        (package / _HEADER).write_bytes(read_sources()[_HEADER])
        (package / _CONFIG).write_bytes(library.with_name(_CONFIG).read_bytes())
        write_library(package / library.name, library.read_bytes())
        write_library(package / rust_library.name, _with_python_optional(rust_code))
        package.chmod(0o755)
        return package

    return ensure_entry(locate, "the C++ library", build)


def _with_python_optional(library: bytes) -> bytearray:
    """Make its references to Python weak, so that it loads in a program that has no Python.

    Only the module `_native` uses them. A wheel holds one Rust library, so C++ gets this copy.
    """
    result = bytearray(library)
    [table] = struct.unpack_from("=Q", library, 0x28)
    entry_size, count = struct.unpack_from("=HH", library, 0x3A)
    # The type, offset, size and linked section of each.
    sections = [
        struct.unpack_from("=4xI16xQQI", library, table + index * entry_size)
        for index in range(count)
    ]
    [(_, symbols, size, link)] = [each for each in sections if each[0] == _SHT_DYNSYM]
    names = sections[link][1]
    for symbol in range(symbols, symbols + size, _SYMBOL_SIZE):
        name, info, section = struct.unpack_from("=IBxH", library, symbol)
        if section == 0 and library.startswith((b"Py", b"_Py"), names + name):
            result[symbol + 4] = _STB_WEAK << 4 | info & 0xF
    return result
