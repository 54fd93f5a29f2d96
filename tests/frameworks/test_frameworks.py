"""Each framework gives the same result with UCC_RS_REPLACE_GLOO=1 as on Gloo, bit for bit.

A sum over two ranks has no order in which the backends could differ.
"""

import re

import pytest
import torch

from frameworks.launch import SCRIPTS, started

STEPS = 4
WIDTH = 64
LEFT = re.compile(r"\[ucc_rs INFO pid (\d+)\] rank \d+ has left group .*? calls? with (\d+) bytes")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def bytes_by_group(log, report):
    return [int(count) for pid, count in LEFT.findall(log) if int(pid) == report["pid"]]


@pytest.fixture
def compare(tmp_path):
    """Checks a script against Gloo. Returns its results, and each rank's bytes by group."""

    def run(script):
        arguments = (f"--steps={STEPS}", f"--width={WIDTH}")
        with (
            started(script, tmp_path / "gloo", *arguments, replace_gloo=False) as on_gloo,
            started(
                script, tmp_path / "ucc_rs", *arguments, replace_gloo=True, UCC_RS_LOG="info"
            ) as on_ucc_rs,
        ):
            gloo, ours = on_gloo(), on_ucc_rs()
        results = gloo.reports[0]["results"]
        for report in gloo.reports + ours.reports:
            assert_equal(report["results"], results)
        carried = [bytes_by_group(ours.log, report) for report in ours.reports]
        assert all(map(sum, carried)), ours.log
        return results, carried

    return run


def test_no_script_knows_of_ucc_rs():
    texts = [path.read_text() for path in SCRIPTS.glob("*.py")]
    assert texts and not any("ucc" in text.lower() for text in texts)


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_data_parallel_training_sends_every_gradient_through_ucc_rs(compare, framework):
    results, carried = compare(f"train_{framework}")
    assert min(map(sum, carried)) >= STEPS * results["parameters"].nbytes


def test_deepspeed_zero_3_sends_its_shards_through_ucc_rs(compare):
    results, carried = compare("train_deepspeed")
    # In each step a rank contributes its half of the parameters, and all of its gradients.
    assert min(map(sum, carried)) >= STEPS * results["parameters"].nbytes * 1.5


def test_tensor_parallel_generation_sums_its_activations_through_ucc_rs(compare):
    _, carried = compare("generate")
    # For each token, both layers sum a row of float32 after attention and after the MLP.
    assert min(map(sum, carried)) >= STEPS * 2 * 2 * WIDTH * 4


def test_torchft_trains_on_ucc_rs_before_and_after_its_group_is_configured_again(compare):
    results, carried = compare("train_torchft")
    assert results["orders"] == [[0, 1], [1, 0]]
    for first, second in carried:
        assert min(first, second) >= STEPS // 2 * results["parameters"].nbytes


def test_the_processes_that_async_save_spawns_agree_on_a_checkpoint_through_ucc_rs(compare):
    results, _ = compare("save_async")
    assert_equal(results["loaded"], results["saved"])


def test_vllm_runs_its_coordinator_and_its_stateless_group_on_ucc_rs(compare):
    results, carried = compare("groups_vllm")
    expected = sum(results["gathered"].chunk(2))
    for name in ("sum", "stateless sum", "sum by messages"):
        assert_equal(results[name], expected)
    # The coordinator's group for tensors, its group for the CPU, and the stateless one.
    for groups in carried:
        assert sum(count >= expected.nbytes for count in groups) >= 3


def test_sglang_runs_its_coordinator_on_ucc_rs(compare):
    results, carried = compare("groups_sglang")
    assert_equal(results["sum"], sum(results["gathered"].chunk(2)))
    # A rank gives its rows to the sum and to the gathering.
    assert min(map(sum, carried)) >= 2 * results["sum"].nbytes
