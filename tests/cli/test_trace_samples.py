"""A real job's traces, against the facts in the SOURCES.md that comes with them."""

import pytest

from harness.needs import need_trace_samples
from ucc_rs._cli.bench.trace import Call
from ucc_rs._cli.bench.trace_reader import read_trace


@pytest.mark.parametrize("name", ["dlrm_kineto", "dlrm_pytorch_et"])
def test_a_real_jobs_traces_have_its_known_calls(name):
    trace = read_trace(need_trace_samples() / f"{name}.tar.gz", None)
    cases = [action.case for action in trace.actions[0] if isinstance(action, Call)]
    assert len(trace.actions) == 8
    assert [c.elements for c in cases if c.collective == "all_reduce"] == [394241, 112, 226960]
    exchanged = [case for case in cases if case.collective != "all_reduce"]
    assert [case.elements for case in exchanged] == [6144, 24, 384, 3392, 6144]
    # Only the execution trace has these. The other's must follow from the ranks' totals.
    assert exchanged[3].sends == (96, 224, 288, 1664, 592, 96, 192, 240)
    assert ("5 calls with no split sizes" in " ".join(trace.notes)) == (name == "dlrm_kineto")


@pytest.mark.slow
def test_a_real_jobs_trace_replays_on_its_eight_ranks(command):
    result = command(f"bench --replay {need_trace_samples()}/dlrm_kineto.tar.gz --n 1 --w 0")
    assert result.rows()["REPLAY-all_reduce-gloo"][0][:2] == [3, 4 * (394241 + 112 + 226960)]
    assert "with no split sizes. Assumed:" in result.stdout
