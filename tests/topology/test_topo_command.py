"""`ucc-rs topo` on this machine, and on bad input."""

import os
import subprocess
import sys

import pytest

from harness.commands import UCC_RS, environment, refusal, run, topo_json
from harness.hardware import two_cpus
from harness.hosts import Network
from harness.needs import need_hosts
from ucc_rs import topology


@pytest.mark.parametrize("words", ["topo", "topo --json --plan 2", "exec --bind -- true"])
def test_it_does_not_import_pytorch(words):
    imports = run(sys.executable, "-X", "importtime", "-m", "ucc_rs", *words.split()).stderr
    assert "ucc_rs._native" in imports and " torch" not in imports


def test_this_machine_is_as_lscpu_says():
    lines = run("lscpu", "--parse=CPU,CORE,NODE").stdout.splitlines()
    cores, nodes = {}, {}
    for cpu, core, node in (line.split(",") for line in lines if not line.startswith("#")):
        cores.setdefault(core, []).append(int(cpu))
        nodes.setdefault(node, []).append(int(cpu))
    nodes.pop("", None)
    found = topo_json()
    assert found["version"] == 1
    assert found["cores"] == sorted(cores.values())
    assert {str(each["id"]): each["cpus"] for each in found["numa_nodes"] if each["cpus"]} == nodes
    assert found["affinity"] == sorted(os.sched_getaffinity(0)) == topology.read().affinity


def test_it_sees_another_processs_affinity_and_variables():
    cpu = two_cpus()[1]
    variables = environment(CUDA_VISIBLE_DEVICES="3")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=variables) as other:
        os.sched_setaffinity(other.pid, [cpu])
        lines = run(UCC_RS, "topo", "--brief", "--pid", other.pid).stdout.splitlines()
        assert topo_json("--pid", other.pid)["variables"] == {"CUDA_VISIBLE_DEVICES": "3"}
    assert lines[0] == f"core affinity for PID {other.pid}: {cpu}"
    assert len(lines) == 3


def test_with_no_sysfs_at_all_it_still_answers_and_binds():
    need_hosts()
    with Network(1) as network:
        [host] = network.hosts
        host.shell("mount -t tmpfs tmpfs /sys")
        text = run(*host.command(UCC_RS, "exec", "--bind", "--", UCC_RS, "topo")).stdout
    assert ": " + " ".join(map(str, sorted(os.sched_getaffinity(0)))) + "\n" in text
    assert "none (this machine has no GPU)" in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--cpus 7-3", 'bad CPU list "7-3"'),
        ("--cpus 8191", "has CPU 8191, but the machine's online CPUs are"),
        ("--cpus=", "the CPU list is empty"),
        ("--pid 99999999", "no process with PID 99999999"),
        ("--plan 0", "cannot plan for 0 ranks"),
        ("--from {}/missing.xml", "missing.xml: cannot read it"),
        ("--from {}", "lists no CPU"),
        ("--svg {}/missing/a.svg", "cannot write"),
    ],
)
def test_a_bad_argument_gets_one_line_that_names_the_cause(tmp_path, words, cause):
    assert cause in refusal("topo", *words.format(tmp_path).split())


def test_a_file_that_is_too_large_or_too_deep_is_refused(tmp_path):
    path = tmp_path / "machine.xml"
    path.write_text('<topology version="2.0">' + "<object>" * 100_000)
    assert "nested too deep" in refusal("topo", "--from", path)
    os.truncate(path, (64 << 20) + 1)
    assert "larger than 64 MiB" in refusal("topo", "--from", path)


def test_the_picture_does_not_overwrite_its_source(tmp_path):
    path, saved = tmp_path / "machine.json", topology.read().to_json()
    path.write_text(saved)
    assert "would overwrite" in refusal("topo", "--from", path, "--svg", path)
    assert path.read_text() == saved


def test_a_full_disk_gets_one_line():
    [line] = run("sh", "-c", '"$0" topo >/dev/full', UCC_RS, status=1).stderr.splitlines()
    assert "No space left" in line
