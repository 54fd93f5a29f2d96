"""A short run of the soak, and proof that it rejects an error which blames the wrong rank."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest

from harness.needs import need_all_for
from harness.paths import TESTS
from harness.placement import on_hosts
from soak.blame import check_blame
from soak.program import Chain, draw_round
from soak.rank import ProgramEnd


@pytest.mark.slow
@pytest.mark.alone
def test_random_programs_survive_random_faults():
    need_all_for(on_hosts(0, 1, engine="ucc"))
    done = subprocess.run(
        [sys.executable, "-m", "soak", "--faults=50", "--jobs=4"],
        cwd=TESTS,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "50 faults, 0 failed" in done.stdout


def test_a_programs_own_stalls_never_add_up_to_its_timeout():
    placement = on_hosts(0, 0, 1, 1)
    totals = []
    for seed in range(300):
        round_ = draw_round(str(seed), placement)
        calls = (call for _, calls in itertools.islice(round_.batches(), 30) for call in calls)
        totals.append(sum(call.stall for call in calls if isinstance(call, Chain)) / round_.timeout)
    # More than half of a stop's timeout makes the ranks vote.
    assert 0.5 < max(totals) < 0.8


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("kill", "rank 0 (host node0, pid 10) died"),
        ("kill", "rank 1 (host node0, pid 11) died"),
        ("kill", "timed out. Missing: rank 1 (host node1, pid 11) does not answer"),
        ("kill", "libucc could not finish a collective"),
        ("stop", "timed out. Missing: rank 2 (host node2, pid 12) is late"),
        ("stop", "timed out. Missing: rank 2 (host node2, pid 12) does not answer"),
    ],
)
def test_the_soak_rejects_an_error_that_does_not_name_the_victim(fault, error):
    placement = on_hosts(0, 1, 2)
    round_ = replace(draw_round("0", placement), fault=fault, victims=(1,))
    with pytest.raises(AssertionError, match="wrong"):
        check_blame(round_, placement, [10, 11, 12], ProgramEnd(error, True, 0, 0))
