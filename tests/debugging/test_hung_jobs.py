"""What a user sees of real jobs under torchrun that hang or are slow."""

import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from torch._C import _distributed_c10d as c10d

from harness.commands import run
from harness.hosts import Network
from harness.needs import need_hosts, need_ucx
from harness.placement import on_hosts
from harness.status import STALL, hung_job, stack_reports, status, status_json, until
from harness.torchrun import started

SCRIPT = Path(__file__).with_name("faulty_job.py")
LAYOUTS = pytest.mark.parametrize(
    "placement", [on_hosts(0, 0, 0, 0), on_hosts(0, 0, 1, 1)], ids=lambda each: each.name
)
pytestmark = [LAYOUTS, pytest.mark.alone]


class Job:
    def __init__(self, stack, counts, folder, fault, timeout, variables):
        self.folder = folder
        network = stack.enter_context(Network(len(counts)))
        self.hosts = network.hosts
        per_host = {host: {"UCC_RS_STALL_WARNING": "3", **variables} for host in range(len(counts))}
        words = map(str, (SCRIPT, fault, folder, timeout))
        self._agents = stack.enter_context(started(network, counts, *words, per_host=per_host))
        # A stopped rank would not end on SIGTERM.
        stack.callback(self.release)
        self.await_files("ready")

    def await_files(self, name):
        until(lambda: len(list(self.folder.glob(f"{name}-*"))) == 4, seconds=240)

    def pid(self, rank):
        return int((self.folder / f"pid-{rank}").read_text())

    def label(self, rank):
        host = self.hosts[rank * len(self.hosts) // 4]
        return f"rank {rank} (host {host.name}, pid {self.pid(rank)})"

    def output(self):
        return "".join(output.read_text() for _, output in self._agents)

    def release(self):
        (self.folder / "go").touch()
        if self._agents[-1][0].poll() is None:
            subprocess.run(["kill", f"-{signal.SIGCONT}", str(self.pid(2))], capture_output=True)

    def statuses(self):
        return {agent.wait(120) for agent, _ in self._agents}

    def ends_well_after_one_warning(self):
        """Returns that warning's verdict."""
        until(lambda: STALL.search(self.output()))
        self.release()
        assert self.statuses() == {0}, self.output()
        [verdict] = STALL.findall(self.output())
        return verdict


@pytest.fixture
def start(placement, tmp_path):
    counts = [4 // placement.host_count] * placement.host_count
    need_hosts()
    need_ucx()
    with ExitStack() as stack:
        yield lambda fault, timeout=600, **variables: Job(
            stack, counts, tmp_path, fault, timeout, variables
        )


def test_a_skipped_call_is_named_by_the_warning_and_by_the_status_on_every_host(start):
    job = start("skipped_call")
    verdict = (
        f'{job.label(2)} is late for all_reduce #5 on group "default_pg", and 3 ranks wait for it'
    )
    for host in job.hosts:
        seen = hung_job(host, waiting=3)
        assert [(rank["pid"], rank["state"]) for rank in seen["ranks"]] == [
            (job.pid(rank), "answers") for rank in range(4)
        ]
        [[call]] = [group["pending"] for group in seen["groups"]]
        assert call.pop("seconds") >= 1
        assert call == {"call": "all_reduce #5", "ranks": [0, 1, 3], "waits_for": [2]}
        assert status(host).endswith(f"\nVerdict: {verdict}.\n")
    until(lambda: stack_reports(job.output(), 2, "stall"))
    assert job.ends_well_after_one_warning() == verdict
    [stack] = stack_reports(job.output(), 2, "stall")
    assert "in save_checkpoint" in stack


def test_a_stuck_data_loader_shows_its_stack_at_the_stall_and_before_torchrun_ends_it(start):
    job = start("stuck_loader", timeout=8)
    seen = hung_job(job.hosts[0], "--stacks", waiting=3)
    stacks = {rank["rank"]: rank["stack"] for rank in seen["ranks"] if rank["stack"]}
    assert list(stacks) == [2] and "dataloader.py" in stacks[2]
    assert job.statuses() == {1}
    output = job.output()
    assert f"Missing: {job.label(2)} is late" in output and len(STALL.findall(output)) == 1
    for occasion in ("stall", "timeout"):
        [stack] = stack_reports(output, 2, occasion)
        assert "in stuck_loader" in stack and "dataloader.py" in stack


def test_crossed_groups_are_a_cycle(start):
    job = start("crossed_groups")
    verdict = (
        f'a cycle of waits: {job.label(1)} waits in all_reduce #1 on group "tp" for rank 2, and '
        f'{job.label(2)} waits in all_reduce #1 on group "dp" for rank 1. In all, 4 ranks wait'
    )
    assert hung_job(job.hosts[-1], waiting=4)["verdict"] == verdict
    for rank in (1, 2):
        [stack] = until(lambda rank=rank: stack_reports(job.output(), rank, "stall"))
        assert "in crossed_groups" in stack
    assert STALL.findall(job.output()) == [verdict]


def test_a_stopped_rank_is_named_and_the_job_goes_on_when_it_resumes(start):
    job = start("stopped_rank")
    verdict = (
        f"{job.label(2)} does not answer (stopped, or cut off) and is needed for all_reduce #2 on "
        'group "default_pg", and 3 ranks wait for it'
    )
    for host in job.hosts:
        assert hung_job(host, "--stacks", waiting=3)["verdict"] == verdict
    assert job.ends_well_after_one_warning() == verdict


def test_a_rank_that_is_5_percent_slower_is_named_after_100_steps(start):
    job = start("slow_rank")
    job.await_files("done")
    for rank in range(4):
        waiting = json.loads((job.folder / f"waiting-{rank}").read_text())
        assert waiting["stragglers"] == [2] and waiting["came_last"][2] >= 70
    [seen] = status_json(job.hosts[0])["jobs"]
    assert seen["verdict"].endswith(f'{job.label(2)} is a straggler on group "default_pg"')
    [row] = [line for line in status(job.hosts[-1]).splitlines() if line.endswith("  straggler")]
    assert row.split()[:3] == ["2", job.hosts[-1].name, str(job.pid(2))]
    job.release()
    assert job.statuses() == {0} and not STALL.search(job.output())


def test_pytorchs_analyser_finds_the_missing_rank_in_the_dumps_of_a_timeout(start, tmp_path):
    dumps = tmp_path / "dumps"
    variables = {"TORCH_FR_DUMP_TEMP_FILE": f"{dumps}/rank_", "UCC_RS_STALL_WARNING": "0"}
    job = start("skipped_call", timeout=4, **variables)
    assert job.statuses() == {1} and not STALL.search(job.output())
    if not hasattr(c10d, "FlightRecorderHook"):
        assert not dumps.exists()
        return
    assert sorted(dumps.iterdir()) == [dumps / f"rank_{rank}" for rank in range(4)]
    result = run(Path(sys.executable).with_name("torchfrtrace"), dumps)
    said = result.stdout + result.stderr
    assert re.findall("missing ranks: (.*)", said) == ["{2}"] and "unrecognized" not in said, said
