"""Runs a script of `scripts/` under torchrun, as a user does, for the tests and the benchmark."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.commands import environment

SCRIPTS = Path(__file__).with_name("scripts")
_TORCHRUN = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
VARIABLES = {
    # No framework may reach beyond this host.
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHFT_USE_OTEL": "false",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
    # The same run on a machine with GPUs.
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "VLLM_TARGET_DEVICE": "cpu",
    "OMP_NUM_THREADS": "1",
    # Or every rank would compile vLLM and SGLang again.
    "PYTHONDONTWRITEBYTECODE": "",
    # DeepSpeed compiles an extension on its first run, with this environment's Ninja.
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "TORCH_EXTENSIONS_DIR": Path(sys.prefix, "torch_extensions"),
}


@dataclass
class Outcome:
    reports: list[dict]
    """What each rank gave to `workload.report`."""
    log: str


@contextmanager
def started(script, folder, *flags, replace_gloo, ranks=2, **variables):
    """Starts the ranks in the new `folder`, and yields a function that waits for their Outcome."""
    folder.mkdir()
    variables = environment(**VARIABLES, **variables)
    variables.pop("UCC_RS_REPLACE_GLOO", None)
    if replace_gloo:
        variables["UCC_RS_REPLACE_GLOO"] = "1"
    words = [sys.executable, "-m", "torch.distributed.run", *_TORCHRUN.split()]
    words += [f"--nproc-per-node={ranks}", SCRIPTS / f"{script}.py", *flags]
    log = folder / "log.txt"
    with log.open("w") as output:
        agent = subprocess.Popen(words, cwd=folder, env=variables, stdout=output, stderr=output)

    def wait():
        where = "ucc_rs" if replace_gloo else "Gloo"
        if status := agent.wait():
            raise RuntimeError(f"{script} on {where} ended with {status}:\n{log.read_text()}")
        reports = [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]
        for threads in (report["threads"] for report in reports):
            if any("gloo" in name for name in threads) == replace_gloo:
                raise RuntimeError(f"{script} did not run on {where}: its threads were {threads}")
        return Outcome(reports, log.read_text())

    try:
        yield wait
    finally:
        # On SIGTERM an agent stops its ranks, which SIGKILL would leave running.
        agent.terminate()
        agent.wait()
