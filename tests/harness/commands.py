"""Runs `ucc-rs` as a user does, with no launcher's or driver's variables but those given."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

UCC_RS = str(Path(sys.executable).with_name("ucc-rs"))


def environment(**variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(
            ("SLURM_", "OMPI_", "PMI", "PRTE_", "FLUX_", "PALS_", "MV2_", "JSM_")
        )
        and not name.endswith(("RANK", "WORLD_SIZE", "_VISIBLE_DEVICES"))
    }
    return inherited | {name: str(value) for name, value in variables.items()}


def free_port():
    """A port on 127.0.0.1 that a server may ask for, and that the kernel gives no other test.

    A closed connection keeps it in TIME_WAIT for a minute.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            server.accept()[0].close()
    return address[1]


def run(*words, status=0, **variables):
    result = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=environment(**variables)
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def topo_json(*words, **variables):
    return json.loads(run(UCC_RS, "topo", "--json", *words, **variables).stdout)


def refusal(*words, status=1, **variables):
    """The one line of error, which must be all that the command prints."""
    result = run(UCC_RS, *words, status=status, **variables)
    [line] = result.stderr.splitlines()
    assert result.stdout == "" and line.startswith(f"ucc-rs {words[0]}: error: ")
    return line
