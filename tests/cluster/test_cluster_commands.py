"""The doctor and the benchmark, on one host and under torchrun on several."""

import os
import re
import subprocess
import sys
from itertools import combinations

import pytest
import torch

from harness.hosts import Network
from harness.needs import need_hosts, need_libucc, need_no_system, need_ucx
from harness.torchrun import torchrun
from ucc_rs._cli.doctor.cluster import peer_order


def ucc_rs_on(counts, arguments, prepare=lambda network: None):
    need_hosts()
    need_ucx()
    with Network(len(counts)) as network:
        prepare(network)
        return torchrun(network, counts, "-m", "--", "ucc_rs", *arguments.split(), seconds=240)


def doctor(**variables):
    command = [sys.executable, "-m", "ucc_rs", "doctor"]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


@pytest.mark.slow
def test_doctor_shows_the_versions_libraries_and_transports():
    need_libucc()
    result = doctor()
    assert result.returncode == 0, result.stderr
    for line in [
        f"PyTorch +{re.escape(torch.__version__)}",
        r"shim +loads, /.*\.so",
        r"UCX +1\.\d+\.\d+, /.*libucp\.so",
        r"libucc +1\.\d+\.\d+, /.*libucc\.so",
        "tcp: .*lo",
    ]:
        assert re.search(line, result.stdout), result.stdout


@pytest.mark.slow
def test_doctor_on_a_bare_host_builds_nothing_and_gives_the_pip_command(tmp_path):
    need_no_system("ucp")
    result = doctor(UCC_RS_LIBRARY_PATH="", UCC_RS_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "not built yet" in result.stdout and not any(tmp_path.iterdir())
    assert 'pip install "ucc-rs[ucx]"' in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "named"),
    [("UCX_TLS=no_such", "UCX_TLS=no_such"), ("UCC_RS_ENGINE=x", "native"), ("RANK=0", "WORLD")],
)
def test_doctor_fails_on_a_bad_variable(setting, named):
    need_ucx()
    result = doctor(**dict([setting.split("=")]))
    assert result.returncode == 1
    assert named in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("hosts", range(1, 9))
def test_doctors_schedule_pairs_all_hosts_in_few_rounds(hosts):
    waiting, met = [peer_order(host, hosts) for host in range(hosts)], []
    for _ in range(hosts):
        fronts = {(host, peers[0]) for host, peers in enumerate(waiting) if peers}
        for host, peer in fronts:
            if (peer, host) in fronts:
                waiting[host].pop(0)
                met += [(host, peer)] * (host < peer)
    assert sorted(met) == list(combinations(range(hosts), 2))


@pytest.mark.slow
@pytest.mark.alone
def test_doctor_measures_each_link_and_finds_the_broken_one():
    def part_hosts_1_and_2(network):
        network.hosts[1].nft(
            "add table inet wall\n"
            "add chain inet wall in { type filter hook input priority 0; }\n"
            f"add rule inet wall in ip saddr {network.hosts[2].address} drop"
        )

    (status, output), *_ = ucc_rs_on([2, 1, 1], "doctor --timeout 8", part_hosts_1_and_2)
    assert re.findall(r"^Host (\S+)", output, re.MULTILINE) == ["node0", "node1", "node2"], output
    for pair in ("node0 - node1", "node0 - node2"):
        assert re.search(rf"{pair}: ucx over tcp/eth0, [\d.]+ us, [1-9]\d* MB/s", output), output
    assert "node1 - node2: FAILED" in output
    assert status != 0


@pytest.mark.slow
def test_bench_runs_under_torchrun_across_hosts():
    flags = "bench --collective all_reduce,send_recv --b 64 --e 64k --f 1024 --n 10"
    (status, output), (other_status, other_output) = ucc_rs_on([2, 1], flags)
    assert (status, other_status) == (0, 0), output + other_output
    assert "Ranks: 3" in output and "Ranks" not in other_output
    rows = re.findall(r"COMMS-RES-\w+-float32-ucc_rs +(\d+)", output)
    assert rows == ["64", "65536"] * 2
