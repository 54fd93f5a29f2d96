"""Generation and training in real frameworks, on Gloo and with UCC_RS_REPLACE_GLOO=1.

Each launch runs a script of tests/frameworks under torchrun, with one thread to a rank. A figure
is the median of the slowest rank's time for a step. The run fails if the results differ.
"""

import argparse
import json
import os
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from frameworks.launch import started
from ucc_rs._cli.counts import at_least

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Two ranks cannot share its 9 query heads and 3 key heads, so each computes all of the attention.
_WHOLE_ATTENTION = {f"model.layers.*.self_attn.{name}_proj": "replicate" for name in "qkvo"}
# The first token includes the prompt, and DDP makes its buckets again in the second step.
_WARMUP_STEPS = 3
# From three ranks up, the backends add in different orders.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _Workload:
    name: str
    script: str
    flags: tuple[str, ...]
    ranks: int = 2


def _workloads(model: str) -> list[_Workload]:
    generation = (f"--model={model}", "--steps=32")
    whole_attention = (*generation, f"--plan={json.dumps(_WHOLE_ATTENTION)}")
    training = ("--width=512", "--steps=60")
    return [
        _Workload('Generation, `tp_plan="auto"`', "generate", generation, ranks=3),
        _Workload("Generation, attention not split", "generate", whole_attention),
        _Workload("Trainer", "train_trainer", training),
        _Workload("accelerate", "train_accelerate", training),
        _Workload("Lightning", "train_lightning", training),
        _Workload("DeepSpeed ZeRO-3", "train_deepspeed", training),
        _Workload("torchft", "train_torchft", training),
        _Workload("`async_save`", "save_async", ("--width=512", "--steps=20")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--rounds", type=at_least(1), default=1, metavar="N", help="launches of each (default: 1)")
    add("--only", default="", metavar="TEXT", help="the workloads with this in their name")
    flags = parser.parse_args()
    model = snapshot_download(_MODEL, allow_patterns=["*.json", "*.safetensors"])

    print(f"PyTorch {torch.__version__} on {len(os.sched_getaffinity(0))} cores.\n")
    print("| Workload | Ranks | Unit | Gloo | ucc_rs | Times faster |\n|---|--:|---|--:|--:|--:|")
    for workload in _workloads(model):
        if flags.only.lower() not in workload.name.lower():
            continue
        gloo, ours = _seconds_per_step(workload, flags.rounds)
        if workload.script == "generate":
            cells = f"tokens/s | {1 / gloo:.1f} | {1 / ours:.1f}"
        else:
            cells = f"ms a step | {gloo * 1e3:.1f} | {ours * 1e3:.1f}"
        print(f"| {workload.name} | {workload.ranks} | {cells} | {gloo / ours:.2f} |", flush=True)


def _seconds_per_step(workload: _Workload, rounds: int) -> tuple[float, float]:
    """On Gloo, and on ucc_rs."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for round_ in range(rounds):
        results = []
        for replace_gloo in (True, False) if round_ % 2 else (False, True):
            reports = _launch(workload, replace_gloo)
            steps = zip(*(report["seconds"][_WARMUP_STEPS:] for report in reports), strict=True)
            seconds[replace_gloo] += map(max, steps)
            results.append(reports[0]["results"])
        torch.testing.assert_close(results[0], results[1], rtol=_TOLERANCE, atol=_TOLERANCE)
    return statistics.median(seconds[False]), statistics.median(seconds[True])


def _launch(workload: _Workload, replace_gloo: bool) -> list[dict[str, Any]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        started(
            workload.script,
            Path(scratch, "run"),
            *workload.flags,
            replace_gloo=replace_gloo,
            ranks=workload.ranks,
        ) as wait,
    ):
        reports: list[dict[str, Any]] = wait().reports
    return reports


if __name__ == "__main__":
    main()
