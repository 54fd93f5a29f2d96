"""The recipe of docs/launchers.md for DeepSpeed's own launcher."""

import shlex

from frameworks.launch import VARIABLES
from harness.commands import free_port, run
from harness.paths import ROOT

TRAIN = """
import os
words = ["result", os.environ["DP_RANK"], os.environ["DP_WORLD_SIZE"], min(os.sched_getaffinity(0))]
os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def test_deepspeeds_ranks_get_cores_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(TRAIN)
    lines = (ROOT / "docs/launchers.md").read_text().splitlines()
    [(program, *words)] = [shlex.split(line) for line in lines if line.startswith("deepspeed ")]
    output = run(program, f"--master_port={free_port()}", *words, **VARIABLES).stdout
    first, second = sorted(line.split()[1:] for line in output.splitlines() if "result " in line)
    assert [first[:2], second[:2]] == [["0", "2"], ["1", "2"]] and first[2] != second[2]
