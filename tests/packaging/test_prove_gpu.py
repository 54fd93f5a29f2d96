"""`make prove-gpu` survives a part that hangs, and needs no pip and no right to make namespaces."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness.hosts import Network
from harness.needs import need_fake_gpu, need_hosts, need_ucx
from harness.paths import ROOT

RUN_PARTS = """
import sys
from pathlib import Path
from release.prove_gpu.report import Report
from release.prove_gpu.runner import Part, run_parts

report, total, *words = sys.argv[1:]
parts = [Part(title, ["sh", "-c", script], float(limit)) for title, script, limit in
         zip(words[0::3], words[1::3], words[2::3])]
run_parts(parts, float(total), Report(Path(report), words[0::3], is_simulated=False))
"""


def python(*words, wrapper=(), **variables):
    command = [*wrapper, sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, timeout=300)
    assert done.returncode == 0


def report_of(folder, total_seconds, *parts):
    python("-c", RUN_PARTS, folder / "report", total_seconds, *(w for part in parts for w in part))
    return (folder / "report").read_text()


def writes(text):
    return f'echo "{text}" > "$PROVE_GPU_SECTION"'


def test_a_part_that_hangs_is_ended_with_its_children_and_loses_nothing_else(tmp_path):
    pids = tmp_path / "pids"
    # One child stays in the part's process group, and one leaves it as torchrun's ranks do.
    children = f"sleep 600 & echo $! >> {pids}; setsid sleep 600 & echo $! >> {pids}"
    report = report_of(
        tmp_path,
        200,
        ("first", writes("a result"), 60),
        ("hangs", f"trap '' TERM; {children}; {writes('half done')}; echo last words; wait", 2),
        ("fails", "exit 1", 60),
        ("skips", f"{writes('no GPU')}; exit 77", 60),
        ("last", f"cp {tmp_path}/report {tmp_path}/meanwhile", 60),
    )
    for row in ("first | passed", "hangs | **timed out**", "fails | **failed**", "last | passed"):
        assert row in report
    for text in ("a result", "half done", "last words", "skips | skipped: no GPU"):
        assert text in report and text in (tmp_path / "meanwhile").read_text()
    assert [Path("/proc", pid).exists() for pid in pids.read_text().split()] == [False, False]


def test_the_whole_run_has_a_limit_too(tmp_path):
    report = report_of(tmp_path, 0.2, ("hangs", "sleep 600", 600), ("late", "true", 600))
    assert "hangs | **timed out**" in report and "late | **timed out**" in report


def prove_without_a_gpu(report):
    command = [sys.executable, "-m", "release.prove_gpu", "--report", report]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_machine_without_a_gpu_is_told_so_and_nothing_else(tmp_path):
    assert prove_without_a_gpu(tmp_path / "report").returncode == 1
    report = (tmp_path / "report").read_text()
    assert "PyTorch sees no GPU" in report and report.count("**failed**") == 1


def test_a_folder_is_refused_as_the_report(tmp_path):
    done = prove_without_a_gpu(tmp_path)
    assert done.returncode == 2 and "--report must name a file" in done.stderr


def test_only_the_wheels_that_are_not_installed_are_unpacked(tmp_path):
    for name in ("carried_only", "pytest"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    unpack = "from release.prove_gpu.wheels import unpack_missing; from pathlib import Path"
    python("-c", f"{unpack}; unpack_missing(Path('{tmp_path}'), Path('{tmp_path}/site'))")
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["carried_only.py"]


@pytest.mark.slow
def test_the_direct_route_is_checked_without_namespaces(tmp_path):
    need_fake_gpu()
    need_hosts()
    need_ucx()
    flags = ["--stand-in", "--parts", "direct", "--no-namespaces", "--report", tmp_path / "report"]
    # Both ranks are on this host, which keeps their sockets off the machine's interfaces.
    with Network(1) as network:
        python("-m", "release.prove_gpu", *flags, wrapper=network.hosts[0].command())
    report = (tmp_path / "report").read_text()
    assert "simulated" in report and "a boot id of its own" in report
    assert "The direct route over TCP | passed" in report
