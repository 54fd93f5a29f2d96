"""Whole scripts, under the launchers that users start them with."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch.distributed as dist

from harness.commands import free_port

SCRIPT = """
import sys

import torch
import torch.distributed as dist
{import_line}

def main(rank=-1, **rendezvous):
    dist.init_process_group(backend="ucc_rs", rank=rank, **rendezvous)
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    route = sys.modules["ucc_rs"].describe()["peers"][0]["route"]
    sys.stdout.write(f"{{total.item()}} by {{route}}\\n")
    dist.destroy_process_group()

def spawned(rank, store):
    main(rank, world_size=2, init_method="file://" + store)

if __name__ == "__main__":
    if len(sys.argv) > 1:
        torch.multiprocessing.spawn(spawned, sys.argv[1:], nprocs=2)
    else:
        main()
"""

FINDS_PLUGINS = hasattr(dist.Backend, "_ensure_backend_registered")


def assert_script_runs(tmp_path, launcher, arguments, *, imports):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(import_line="import ucc_rs" if imports else ""))
    command = [sys.executable, *launcher, script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["3 by shm"] * 2


@pytest.mark.slow
def test_torchrun_needs_no_import_where_pytorch_reads_entry_points(tmp_path):
    assert "ucc_rs" in entry_points(group="torch.distributed.backends").names
    port = free_port()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    assert_script_runs(tmp_path, torchrun, [], imports=not FINDS_PLUGINS)


@pytest.mark.slow
def test_multiprocessing_spawn(tmp_path):
    assert_script_runs(tmp_path, [], [tmp_path / "store"], imports=True)
