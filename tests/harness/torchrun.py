"""Runs torchrun on several hosts: `python -m harness.torchrun 2+2 SCRIPT [ARGUMENTS]`."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.hosts import INTERFACE, Network, why_no_hosts


@contextmanager
def started(network, counts, *words, per_host=None, capture=True):
    """Starts `counts[i]` ranks on host i, and yields each host's agent and its file of output."""
    with ExitStack() as stack:
        agents = []
        for index, (host, count) in enumerate(zip(network.hosts, counts, strict=True)):
            flags = [f"--nnodes={len(counts)}", f"--node-rank={index}", f"--nproc-per-node={count}"]
            flags += [f"--master-addr={network.hosts[0].address}", "--master-port=29500"]
            variables = {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
            output = stack.enter_context(tempfile.NamedTemporaryFile("a"))
            agent = subprocess.Popen(
                host.command(sys.executable, "-m", "torch.distributed.run", *flags, *words),
                env={**os.environ, **variables, **(per_host or {}).get(index, {})},
                stdout=output if capture else None,
                stderr=subprocess.STDOUT if capture else None,
            )
            # On SIGTERM an agent stops its ranks, which SIGKILL would leave running.
            stack.callback(agent.wait)
            stack.callback(agent.terminate)
            agents.append((agent, Path(output.name)))
        yield agents


def torchrun(network, counts, *words, seconds=None, **options):
    """The same to its end. Returns each host's status and output."""
    with started(network, counts, *words, **options) as agents:
        return [(agent.wait(seconds), output.read_text()) for agent, output in agents]


def main(layout, *words):
    if reason := why_no_hosts():
        sys.exit(f"cannot make hosts: {reason}")
    counts = [int(count) for count in layout.split("+")]
    print(f"==> {layout} ranks on {len(counts)} hosts", flush=True)
    with Network(len(counts)) as network:
        results = torchrun(network, counts, *words, capture=False)
    sys.exit(any(status for status, _ in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
