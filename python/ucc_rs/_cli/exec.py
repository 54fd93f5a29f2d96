"""Run a command as one rank of a job, under torchrun --no-python, srun, mpirun or the like.

The command replaces this process, so its exit status and signals pass through. It gets NAME_RANK
and NAME_WORLD_SIZE for each dimension of the mesh, and also RANK, WORLD_SIZE and LOCAL_RANK where
the launcher has other names for them and they are unset.
"""

import argparse
import os
import signal
import sys
from contextlib import suppress

from .. import _native
from ..ranks._sources import current_mesh_variables, has_mesh_for, mesh_variables
from .errors import CommandError

# The exit statuses that a shell gives in these cases.
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--bind] [--mesh MESH] -- COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "--bind", action="store_true", help="give this rank its own cores and memory, by its GPU"
    )
    parser.add_argument(
        "--mesh",
        help="sizes as in pp=2,dp=-1,tp=2: the last varies fastest, and -1 takes what is left "
        "(default: that of an outer exec, or else dp=-1)",
    )
    parser.add_argument("command_line", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    given = arguments.command_line
    command = given[1:] if given[:1] == ["--"] else given
    if not command or not command[0]:
        raise CommandError("name the command to run, as in `ucc-rs exec -- python train.py`")
    try:
        launch = _native.Launch()
        added, stale = launch.torch_variables, []
        if arguments.mesh is not None or not has_mesh_for(launch.world_size):
            stale = current_mesh_variables()
            added |= mesh_variables("dp=-1" if arguments.mesh is None else arguments.mesh)
        if arguments.bind:
            from ..topology._bind import bind_process

            for warning in bind_process()[1]:
                sys.stderr.write(f"ucc-rs exec: warning: {warning}\n")
    except ValueError as error:
        raise CommandError(str(error)) from error

    environment = _inherited_environment()
    for name in stale:
        environment.pop(name.encode(), None)
    environment.update({name.encode(): value.encode() for name, value in added.items()})
    # Python ignores these two, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.stderr.write(f"ucc-rs exec: error: cannot run {command[0]!r}: {error.strerror}\n")
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)


def _inherited_environment() -> dict[bytes, bytes]:
    """Our environment, without the LC_CTYPE that Python sets when it starts in the C locale."""
    environment = dict(os.environb)
    with suppress(OSError), open("/proc/self/environ", "rb") as original:  # noqa: PTH123 (slow import)
        entries = dict(entry.partition(b"=")[::2] for entry in original.read().split(b"\0"))
        environment.pop(b"LC_CTYPE", None)
        if b"LC_CTYPE" in entries:
            environment[b"LC_CTYPE"] = entries[b"LC_CTYPE"]
    return environment
