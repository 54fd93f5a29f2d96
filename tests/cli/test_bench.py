"""`ucc-rs bench`: its flags, its figures and its files."""

import csv
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.commands import UCC_RS
from ucc_rs._cli.bench.machine import available_memory
from ucc_rs._cli.bench.pattern import make_patterns
from ucc_rs._cli.bench.sizes import format_size, parse_size
from ucc_rs._cli.bench.sweep import COLLECTIVES, DTYPES

QUICK = "--n 2 --w 0"

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8", 8),
        ("8B", 8),
        ("64k", 65_536),
        ("64 KB", 65_536),
        ("1M", 1_048_576),
        ("1MiB", 1_048_576),
        ("1.5m", 1_572_864),
        ("2G", 2_147_483_648),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.integers(0, 35))
def test_a_printed_size_reads_back_the_same(number, shift):
    assert parse_size(format_size(number << shift)) == number << shift


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--np 0", "--np"),
        ("--np 100000000", "--np is too large"),
        ("--b 8x", "--b"),
        ("--b 0", "--b"),
        ("--ss 8,,16", "--ss"),
        ("--ss 8 --f 4", "--ss lists every size"),
        ("--b 2M --e 1M", "--b (2 MiB) is larger than --e (1 MiB)"),
        ("--e 100000000G", "--e is too large"),
        ("--f 1", "--f"),
        ("--n 0", "--n"),
        ("--n 99999999999999999999", "--n"),
        ("--b 100000000G", "--b or --e is too large"),
        ("--pt2pt one2one --window 2000000000", "--window is too large"),
        ("--w -1", "--w"),
        ("--z 2", "--z"),
        ("--c yes", "--c"),
        ("--collective all_reduce,allgather", "'allgather'"),
        ("--collective send_recv --np 1", "--np 2"),
        ("--data-types float33", "'float33'"),
        ("--backend gloo,", "--backend"),
        ("--backend glue", "'glue'"),
        ("--coll barrier", "--coll"),
        ("--np 4 --multi-comms 2 --root 2", "--root 2"),
        ("--multi-comms 3", "--multi-comms 3"),
        ("--device tpu", "--device"),
        ("--device xpu", "finds no xpu device"),
        ("--device cuda --shared", "--shared"),
        ("--pt2pt one2one --np 1", "--pt2pt"),
        ("--pt2pt one2one --collective barrier", "--collective does not go with --pt2pt"),
        ("--window 5", "--window needs --pt2pt"),
        ("--overlap --z 1", "--z does not go with --overlap"),
        ("--replay trace.json --root 0", "--root does not go with --replay"),
        ("--replay trace.json", "cannot read trace.json"),
        ("--json nowhere/out.json", "--json"),
        ("--csv .", "--csv"),
        ("--json out --csv ./out", "--csv would overwrite the file of --json"),
        ("--plot out.txt", "--plot"),
    ],
)
def test_a_bad_flag_gets_one_line_that_names_it(command, flags, named):
    assert named in command(f"bench {flags}", status=None).error()


def test_a_plot_without_matplotlib_is_refused_before_the_run(command):
    result = command("bench --plot a.png", patch="sys.modules['matplotlib'] = None", status=1)
    assert "ucc-rs[plot]" in result.error() and not result.stdout


@pytest.mark.parametrize(
    ("membership", "file", "counters"),
    [
        ("0::/jobs/7", "sys/fs/cgroup/jobs/memory.max", "anon 700\nfile 90\nanon_thp 50"),
        (
            "4:memory:/jobs/7",
            "sys/fs/cgroup/memory/jobs/7/memory.limit_in_bytes",
            "rss 9\ntotal_rss 700",
        ),
    ],
)
def test_what_is_left_of_a_cgroups_limit_bounds_the_memory(tmp_path, membership, file, counters):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n")
    write("proc/self/cgroup", membership)
    write(file, "max\n")
    assert available_memory(2, tmp_path) == 8_192_000
    write(file, "5000000\n")
    assert available_memory(2, tmp_path) == 5_000_000
    write(Path(file).with_name("memory.stat"), counters)
    assert available_memory(2, tmp_path) == 4_999_300


@pytest.mark.parametrize("ranks", [2, 127, 1000])
def test_the_expected_sum_is_exact_even_in_bfloat16(ranks):
    patterns, expected = make_patterns(ranks, torch.bfloat16, torch.device("cpu"))
    total, term = torch.zeros(2, 5000, dtype=torch.bfloat16)
    for pattern in patterns:
        pattern.write(term, 3)
        total += term
    assert expected.matches(total, 3) and not expected.matches(total, 4)


def test_two_backends_get_rows_ratios_and_files_that_agree(command):
    result = command("bench --b 8 --e 1M --f 256 --n 5 --json a.json --csv a.csv --plot a.png")
    ours, gloo = (result.rows()[f"all_reduce-float32-{name}"] for name in ("ucc_rs", "gloo"))
    assert [row[:2] for row in ours] == [[8, 2], [2048, 512], [524288, 131072]]
    for first, second in zip(ours, gloo, strict=True):
        assert second[10] == pytest.approx(second[9] / first[9], rel=0.02, abs=0.01)
    assert result.stderr == ""

    saved = json.loads(Path("a.json").read_text())
    assert (saved["format"], saved["version"], saved["mode"]) == ("ucc-rs bench", 1, "collective")
    assert saved["libraries"]["torch"] == torch.__version__
    assert [machine["cores"] for machine in saved["machines"]] == [os.cpu_count()]
    assert saved["settings"]["timed_calls"] == 5
    assert [row["p50_us"] for row in saved["results"][::2]] == pytest.approx(
        [row[2] for row in ours], abs=0.051
    )
    as_text = [{"version": "1"} | {k: str(v) for k, v in row.items()} for row in saved["results"]]
    assert list(csv.DictReader(Path("a.csv").read_text().splitlines())) == as_text
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_every_panel_of_the_plot_shows_the_median_and_its_spread_on_a_named_machine(command):
    patch = """
        import json, pathlib
        from matplotlib.figure import Figure
        def describe(figure, path, **_):
            panels = [
                [each.get_ylabel(), each.get_yscale(), len(each.collections)]
                + [list(line.get_ydata()) for line in each.lines]
                for each in figure.axes
            ]
            pathlib.Path(path).write_text(json.dumps([figure.get_suptitle(), *panels]))
        Figure.savefig = describe
    """
    command("bench --ss 8,4k --n 5 --json a.json --plot a.png", patch=patch)
    title, times, bandwidths, gains = json.loads(Path("a.png").read_text())
    saved = json.loads(Path("a.json").read_text())
    assert saved["machines"][0]["cpu"] in title and saved["machines"][0]["host"] in title
    ours, gloo = ([row["slowest_p50_us"] for row in saved["results"][n::2]] for n in (0, 1))
    assert times == ["time (µs)", "log", 2, ours, gloo]
    assert bandwidths[1:4] == ["log", 2, pytest.approx([8e-3 / ours[0], 4.096 / ours[1]])]
    assert gains[1:4] == ["log", 1, pytest.approx([gloo[0] / ours[0], gloo[1] / ours[1]])]


def test_a_file_that_cannot_be_written_does_not_cost_the_others(command):
    result = command(f"bench --backend gloo --e 8 {QUICK} --json /dev/full --csv a.csv", status=1)
    assert "--json: cannot write '/dev/full'" in result.error()
    assert len(Path("a.csv").read_text().splitlines()) == 2


def test_a_closed_pipe_ends_the_run_without_a_traceback(command):
    patch = "import os; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
    error = command("bench --backend gloo", patch=patch, status=1).error()
    assert error.endswith("cannot write to standard output: Broken pipe")


@pytest.mark.slow
def test_every_collective_and_type_runs_on_an_odd_number_of_ranks(command):
    every = f"--collective {','.join(COLLECTIVES)} --data-types {','.join(DTYPES)}"
    flags = "--np 3 --root 2 --backend ucc_rs --ss 64k,1 --n 1 --w 0"
    rows = command(f"bench {flags} {every}").rows()
    assert len(rows) == (len(COLLECTIVES) - 1) * len(DTYPES) + 1
    assert [row[0] for row in rows["all_reduce-float64"]] == [8, 65536]
    assert [row[0] for row in rows["all_gather-float32"]] == [12, 65532]
    assert [row[0] for row in rows["barrier-float32"]] == [0]


def test_sizes_and_bandwidths_follow_params_formulas(command):
    # The size, the elements per rank and the bus factor, as PARAM prints them for 3 ranks.
    expected = {
        "all_reduce": (1200, 300, 4 / 3),
        "reduce": (1200, 300, 1),
        "broadcast": (1200, 300, 1),
        "all_gather_base": (1200, 100, 2 / 3),
        "gather": (1200, 300, 2 / 3),
        "scatter": (1200, 300, 2 / 3),
        "reduce_scatter": (1200, 100, 2 / 3),
        "all_to_allv": (1200, 100, 2 / 3),
        "incast": (2400, 300, 1),
    }
    flags = f"--np 3 --backend ucc_rs --b 1200 --e 1200 --z 0 {QUICK} --json a.json"
    command(f"bench {flags} --collective {','.join(expected)}")
    results = json.loads(Path("a.json").read_text())["results"]
    for row, (size, elements, factor) in zip(results, expected.values(), strict=True):
        assert (row["bytes"], row["elements_per_rank"]) == (size, elements)
        assert row["algbw_gb_s"] == pytest.approx(size / 1e9 / (row["p50_us"] / 1e6))
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * factor)
        assert row["p75_us"] == pytest.approx((row["p50_us"] + row["max_us"]) / 2)


def test_it_makes_the_calls_asked_for_on_fresh_inputs_and_reports_each_rank(command):
    patch = """
        import time
        broadcast = dist.broadcast
        def slow_on_rank_1(tensor, src, group):
            broadcast(tensor, src, group=group)
            if dist.get_rank() == 1:
                time.sleep(0.02)
                print(hash(tuple(tensor.tolist())), file=sys.stderr)
        dist.broadcast = slow_on_rank_1
    """
    flags = "bench --backend gloo --collective broadcast --b 1k --e 1k --n 7 --w 2"
    result = command(flags, patch=patch)
    inputs = result.stderr.split()
    assert len(inputs) == len(set(inputs)) == 9
    [[_, _, p50, _, _, least, most, _, _, slowest]] = result.rows()["broadcast-float32"]
    assert least < p50 < most and min(most, slowest) >= 20_000


def test_non_blocking_calls_in_several_groups_use_the_groups_root(command):
    patch = """
        import os
        broadcast = dist.broadcast
        def telling(tensor, src, group, async_op):
            members = dist.get_process_group_ranks(group)
            os.write(2, f"{dist.get_rank()} in {members} from {src}, {async_op}\\n".encode())
            return broadcast(tensor, src, group=group, async_op=async_op)
        dist.broadcast = telling
    """
    flags = f"--np 4 --multi-comms 2 --root 1 --z 0 --collective broadcast --e 8 {QUICK}"
    calls = command(f"bench --backend ucc_rs {flags}", patch=patch).stderr.splitlines()
    groups = ["[0, 2] from 2", "[1, 3] from 3"]
    assert sorted(calls) == [f"{n // 2} in {groups[n // 2 % 2]}, True" for n in range(8)]


CORRUPTING = """
    real = dist.{call}
    class Corrupting:
        def __init__(self, work, tensor):
            self.work, self.tensor = work, tensor
        def wait(self):
            self.work.wait()
            self.tensor[5000] += dist.get_rank()
    def corrupting(tensor, *others, async_op=False, **named):
        if isinstance(tensor, list):
            return [Corrupting(work, op.tensor) for work, op in zip(real(tensor), tensor)]
        work = Corrupting(real(tensor, *others, **named, async_op=True), tensor)
        return work if async_op else work.wait()
    dist.{call} = corrupting
"""


@pytest.mark.parametrize(
    ("call", "flags", "name"),
    [
        ("all_to_all_single", "--collective all_to_all_single", "all_to_all_single"),
        ("all_to_all_single", "--collective all_to_allv --z 0", "all_to_allv"),
        ("all_to_all_single", "--collective all_to_allv --overlap", "all_to_allv"),
        ("reduce", "--collective reduce --root 1", "reduce"),
        ("batch_isend_irecv", "--pt2pt one2one --window 1", "pt2pt"),
    ],
)
def test_one_wrong_element_on_one_rank_fails_the_run(command, call, flags, name):
    words = f"bench --backend gloo --b 64k --e 64k {flags} --json a.json"
    assert command(words, patch=CORRUPTING.format(call=call), status=1).error() == (
        f"ucc-rs bench: error: {name}, float32 (64 KiB) on gloo gave a wrong result on rank 1"
    )
    assert not Path("a.json").exists()


def test_the_check_can_be_turned_off(command):
    words = f"bench --backend gloo --b 64k --e 64k --collective all_to_allv --c 0 {QUICK}"
    assert command(words, patch=CORRUPTING.format(call="all_to_all_single")).rows()


@pytest.mark.parametrize(("pattern", "pairs"), [("one2one", 1), ("pairwise", 2)])
def test_pt2pt_sends_its_windows_between_the_pairs(command, pattern, pairs):
    patch = """
        import os
        post = dist.batch_isend_irecv
        def telling(batch):
            os.write(2, f"{dist.get_rank()}:{batch[0].peer}x{len(batch)} ".encode())
            return post(batch)
        dist.batch_isend_irecv = telling
    """
    flags = f"--np 5 --backend ucc_rs --pt2pt {pattern} --window 3 --b 64k --e 64k {QUICK}"
    result = command(f"bench {flags} --json a.json", patch=patch)
    ends = [(0, 1), (1, 0)] if pairs == 1 else [(0, 2), (1, 3), (2, 0), (3, 1)]
    assert set(result.stderr.split()) == {f"{a}:{b}x{n}" for a, b in ends for n in (3, 6)}
    [row] = json.loads(Path("a.json").read_text())["results"]
    assert row["total_uni_gb_s"] == pytest.approx(pairs * row["avg_uni_gb_s"])
    assert row["total_bi_gb_s"] == pytest.approx(pairs * row["avg_bi_gb_s"])
    assert len(result.rows()["pt2pt-float32"][0]) == 11


@pytest.mark.parametrize(("starts_at", "hidden"), [("posted", 100), ("now[0]", 0)])
def test_overlap_tells_a_call_that_runs_by_itself_from_one_that_does_not(
    command, starts_at, hidden
):
    # On this clock, a call takes 1 ms and a product of n rows takes n cubed ns.
    patch = f"""
        import time, types
        now = [0]
        time.perf_counter_ns = lambda: now[0]
        def multiply(left, right, out):
            now[0] += len(left) ** 3
        def barrier(group=None, async_op=False):
            posted = now[0]
            def wait():
                now[0] = max(now[0], {starts_at} + 1_000_000)
            return types.SimpleNamespace(wait=wait)
        torch.mm, dist.barrier = multiply, barrier
    """
    words = f"bench --np 1 --backend gloo --collective barrier --overlap {QUICK}"
    [row] = command(words, patch=patch).rows()["OVERLAP-barrier-float32"]
    assert row == [0, 100, 1, 1000, 1000, 1000 if hidden else 2000, hidden]


def test_overlap_runs_on_real_backends(command):
    rows = command(f"bench --overlap --b 256k --e 256k {QUICK}").rows()
    assert list(rows) == [f"OVERLAP-all_reduce-float32-{name}" for name in ("ucc_rs", "gloo")]


def test_shared_tensors_reach_the_backend(command):
    patch = """
        empty, all_gather, made = ucc_rs.empty, dist.all_gather, set()
        def recording(*size, dtype):
            made.add((tensor := empty(*size, dtype=dtype)).data_ptr())
            return tensor
        def telling(outputs, tensor, group=None, **named):
            if tensor.dtype == torch.float32 and dist.get_rank() == 0:
                print({outputs[0].data_ptr(), tensor.data_ptr()} <= made, file=sys.stderr)
            return all_gather(outputs, tensor, group=group, **named)
        ucc_rs.empty, dist.all_gather = recording, telling
    """
    flags = f"--shared --backend ucc_rs --collective all_gather,all_reduce --b 1M --e 1M {QUICK}"
    assert command(f"bench {flags}", patch=patch).stderr.split() == ["True"] * 2


def test_a_backend_of_another_package_is_found_by_its_entry_point(command):
    Path("other-1.0.dist-info").mkdir()
    Path("other-1.0.dist-info/METADATA").write_text("Name: other\nVersion: 1.0\n")
    Path("other-1.0.dist-info/entry_points.txt").write_text(
        "[torch.distributed.backends]\nother = other:register\n"
    )
    Path("other.py").write_text(
        "import torch.distributed as dist\n"
        "def register():\n"
        "    dist.Backend.register_backend('other', dist.ProcessGroupGloo, devices=['cpu'])\n"
    )
    result = command(f"bench --backend other --e 8 {QUICK}", patch="sys.path.append('.')")
    assert list(result.rows()) == ["all_reduce-float32"]


def test_a_terminal_gets_a_progress_bar(command):
    screen, terminal = pty.openpty()
    try:
        size = (24).to_bytes(2, sys.byteorder) + (80).to_bytes(2, sys.byteorder) + bytes(4)
        patch = f"""
            import fcntl, os
            os.dup2(os.open({os.ttyname(terminal)!r}, os.O_WRONLY | os.O_NOCTTY), 2)
            fcntl.ioctl(2, {termios.TIOCSWINSZ}, {size!r})
        """
        result = command(f"bench --backend gloo --e 32 {QUICK}", patch=patch)
        os.set_blocking(screen, False)
        shown = b""
        with suppress(BlockingIOError):
            while True:
                shown += os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
    assert b"| 0/3 [" in shown
    assert len(result.rows()["all_reduce-float32"]) == 3 and "/3" not in result.stdout


def test_it_ends_when_a_rank_dies(command):
    patch = """
        import os, signal
        def dying(tensor, src, group):
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        dist.broadcast = dying
    """
    result = command("bench --backend gloo --collective broadcast", patch=patch, status=1)
    assert "process 1 terminated with signal SIGKILL" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_a_stopped_bench(stop, tmp_path):
    with subprocess.Popen(
        [UCC_RS, "bench", "--n", "1000000000"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        # A shell has its background jobs ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as bench:
        assert bench.stdout.readline().startswith("Ranks: 2")
        time.sleep(0.2)
        bench.send_signal(stop)
        # The pipe closes only when every rank has gone.
        bench.communicate(timeout=60)
    assert bench.returncode in (128 + stop, -stop)
