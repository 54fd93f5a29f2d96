"""Compile the C++ shim for the installed PyTorch, check that it loads, and print its path.

Nothing is compiled if the wheel has that shim, or the cache does (UCC_RS_CACHE_DIR, by default
~/.cache/ucc_rs).
"""

import argparse

from .errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake",
        action="store_true",
        help="build the library for C++ programs, and print the folder of its CMake package",
    )


def run(arguments: argparse.Namespace) -> None:
    print(_prepare_package() if arguments.cmake else prepare_shim())


def _prepare_package() -> str:
    from .._loader.cmake_package import ensure_package
    from .._loader.errors import ShimError

    try:
        return str(ensure_package())
    except (ShimError, ValueError) as error:
        raise CommandError(str(error)) from error


def prepare_shim() -> str | None:
    """Build and load the shim, and return its path."""
    from .._loader import load_shim
    from .._loader.errors import ShimError

    try:
        return load_shim().__file__
    except (ShimError, ValueError) as error:
        raise CommandError(str(error)) from error
