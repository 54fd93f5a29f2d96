"""Compile the C++ shim for the installed PyTorch, check that it loads, and print its path.

Nothing is compiled if the wheel has that shim, or the cache does (UCC_RS_CACHE_DIR, by default
~/.cache/ucc_rs).
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake",
        action="store_true",
        help="build the library for C++ programs, and print the folder of its CMake package",
    )


def run(arguments: argparse.Namespace) -> None:
    print(_prepare_package() if arguments.cmake else prepare_shim())


def prepare_shim() -> str | None:
    """Build and load the shim, and return its path."""
    from .._loader import load_shim

    with _as_command_error():
        return load_shim().__file__


def _prepare_package() -> str:
    from .._loader.cmake_package import ensure_package

    with _as_command_error():
        return str(ensure_package())


@contextmanager
def _as_command_error() -> Iterator[None]:
    from .._loader.errors import ShimError

    try:
        yield
    except (ShimError, ValueError) as error:
        raise CommandError(str(error)) from error
