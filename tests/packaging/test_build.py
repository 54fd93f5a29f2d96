"""Registration, and the building, caching and loading of the C++ shim."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

import pytest
import torch

from ucc_rs._loader import cache, compiler, load_shim
from ucc_rs._loader.errors import ShimError

BUILD = [sys.executable, "-m", "ucc_rs", "build"]
NOTICE = "compiling the shim"


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(scope="module")
def built_shim():
    return Path(load_shim().__file__)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache with spaces"
    monkeypatch.setenv("UCC_RS_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def warm_cache(built_shim, cold_cache, monkeypatch):
    """A cache that holds the shim, and a compiler that fails if anything asks for another."""
    cold_cache.mkdir(mode=0o755)
    shutil.copy(built_shim, cold_cache)
    monkeypatch.setenv("CXX", "false")
    return cold_cache


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import ucc_rs; import torch",
        "import torch; import ucc_rs",
        "import ucc_rs, importlib.util as util; util.find_spec('torch'); import torch.nn",
    ],
)
def test_importing_registers_in_any_order_and_builds_nothing(imports, cold_cache):
    run_python(f"""
        {imports}
        import sys
        import torch.distributed as dist
        assert dist.Backend.UCC_RS == "ucc_rs"
        assert "ucc_rs" not in dist.Backend.default_device_backend_map.values()
        assert "ucc_rs._shim" not in sys.modules
        assert type(torch.__loader__).__name__ == "SourceFileLoader"
    """)
    assert not cold_cache.exists()


def test_importing_loads_no_pytorch_and_starts_no_thread():
    run_python("""
        import os, sys
        import ucc_rs
        assert "torch" not in sys.modules
        assert len(os.listdir("/proc/self/task")) == 1
    """)


@pytest.mark.slow
def test_we_do_not_become_the_default_of_an_accelerator_that_has_none():
    run_python("""
        import torch
        import torch.distributed as dist
        torch.accelerator.current_accelerator = lambda **_: torch.device("mtia")
        import ucc_rs
        assert dist.Backend.backend_capability["ucc_rs"] == ["cpu", "cuda", "mtia"]
        assert "mtia" not in dist.Backend.default_device_backend_map
    """)


@pytest.mark.slow
def test_the_entry_point_alone_makes_the_name_work():
    run_python("""
        from importlib.metadata import entry_points
        import torch.distributed as dist
        if not hasattr(dist.Backend, "_ensure_backend_registered"):
            # This PyTorch does not read the entry points yet, so do what a newer one does.
            entry_points(group="torch.distributed.backends")["ucc_rs"].load()()
        dist.init_process_group("ucc_rs", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
    """)


@pytest.mark.slow
@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_describe_finds_our_backend_in_mixed_groups_and_refuses_other_groups(debug):
    run_python(
        """
        import pytest, torch, ucc_rs
        import torch.distributed as dist
        with pytest.raises(ValueError, match="no default process group"):
            ucc_rs.describe()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(ValueError, match="uses gloo, not ucc_rs"):
            ucc_rs.describe()
        assert ucc_rs.describe(dist.new_group(backend="ucc_rs"))["size"] == 1
        for mixed in ("cpu:ucc_rs,cuda:gloo", "cuda:gloo,cpu:ucc_rs", "cpu:gloo,cuda:ucc_rs"):
            group = dist.new_group(backend=mixed)
            dist.all_reduce(torch.ones(1), group=group)
            dist.barrier(group)
            assert ucc_rs.describe(group)["size"] == 1
        with pytest.raises(ValueError, match="not a member"):
            ucc_rs.describe(dist.GroupMember.NON_GROUP_MEMBER)
        with pytest.raises(TypeError, match="not str"):
            ucc_rs.describe("world")
        """,
        TORCH_DISTRIBUTED_DEBUG=debug,
    )


@pytest.mark.slow
def test_a_group_takes_our_options_and_passes_over_another_backends():
    run_python("""
        import pytest, ucc_rs
        import torch.distributed as dist
        ours = ucc_rs.Options(deterministic=True)
        store = dist.HashStore()
        dist.init_process_group("ucc_rs", store=store, rank=0, world_size=1, pg_options=ours)
        theirs = dist.ProcessGroupGloo._Options()
        group = dist.new_group(backend="cuda:gloo,cpu:ucc_rs", pg_options=theirs)
        assert ucc_rs.describe(group)["size"] == 1
        with pytest.raises(TypeError, match="must be a ucc_rs.Options, not dict"):
            dist.new_group(pg_options={"engine": "native"})
    """)


@pytest.mark.slow
def test_eight_ranks_on_a_cold_cache_build_once(cold_cache, tmp_path):
    result = run_python(f"""
        import torch, ucc_rs
        import torch.distributed as dist

        def main(rank):
            store = dist.FileStore({str(tmp_path / "store")!r}, 8)
            dist.init_process_group("ucc_rs", store=store, rank=rank, world_size=8)
            total = torch.tensor([rank])
            dist.all_reduce(total)
            assert total.item() == 28
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(main, nprocs=8, start_method="fork")
    """)
    assert result.stderr.count(NOTICE) == 1
    assert sorted(path.suffix for path in cold_cache.iterdir()) == [".lock", ".log", ".so"]


def test_a_killed_builder_blocks_nobody_and_publishes_nothing(cold_cache, tmp_path, monkeypatch):
    started = tmp_path / "started"
    stuck = write_script(tmp_path / "stuck-c++", f"touch '{started}'; exec sleep 600")
    builder = subprocess.Popen(BUILD, env={**os.environ, "CXX": stuck}, start_new_session=True)
    try:
        while not started.exists():
            assert builder.poll() is None
            time.sleep(0.05)
        # Its CMake and compiler live on, and must not keep the lock.
        builder.kill()
        builder.wait()
        assert list(cold_cache.glob("*.tmp-*"))

        monkeypatch.setenv("CXX", "false")
        with pytest.raises(ShimError, match="the build with false failed"):
            cache.ensure_built()
        assert sorted(path.suffix for path in cold_cache.iterdir()) == [".lock", ".log"]
    finally:
        os.killpg(builder.pid, signal.SIGKILL)


def test_a_failed_build_names_the_pytorch_version_and_the_log(cold_cache, tmp_path):
    broken = write_script(tmp_path / "broken-c++", "echo out of order >&2; exit 1")
    result = subprocess.run(
        BUILD, env={**os.environ, "CXX": broken}, capture_output=True, text=True, check=False
    )
    [log] = cold_cache.glob("*.log")
    assert result.returncode == 1
    assert f"cannot build the ucc_rs shim for PyTorch {torch.__version__}" in result.stderr
    assert str(log) in result.stderr
    assert "Traceback" not in result.stderr
    assert "out of order" in log.read_text()


def test_a_missing_compiler_is_named(cold_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-c++")
    with pytest.raises(ShimError, match=r"CXX names the C\+\+ compiler 'no-such-c\+\+'"):
        cache.ensure_built()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ShimError, match=r"no C\+\+ compiler"):
        cache.ensure_built()


def test_missing_python_headers_are_named(cold_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(ShimError, match=r"no Python\.h in .* Install python3-dev"):
        cache.ensure_built()


def test_a_pytorch_that_is_too_old_is_named(cold_cache, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ShimError, match=r"PyTorch 2\.9\.1\+cpu: it needs PyTorch 2\.11 or newer"):
        cache.ensure_built()


def test_a_warm_cache_needs_no_compiler_and_is_not_written_to(warm_cache):
    result = subprocess.run(BUILD, capture_output=True, text=True, check=True)
    assert list(warm_cache.iterdir()) == [Path(result.stdout.strip())]
    assert NOTICE not in result.stderr


@pytest.mark.parametrize("changed", ["torch", "python", "source"])
def test_a_shim_is_not_reused_after_a_change_of(changed, warm_cache, tmp_path, monkeypatch):
    sources = shutil.copytree(compiler._SOURCES, tmp_path / "sources")
    monkeypatch.setattr(compiler, "_SOURCES", sources)
    assert cache.ensure_built().parent == warm_cache

    if changed == "torch":
        monkeypatch.setattr(torch, "__version__", "3.0.0")
    elif changed == "python":
        monkeypatch.setitem(sysconfig.get_config_vars(), "SOABI", "cpython-399-x86_64-linux-gnu")
    else:
        with (sources / "generated" / "bridge.h").open("a") as header:
            header.write("\n")
    with pytest.raises(ShimError, match="the build with false failed"):
        cache.ensure_built()


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
@pytest.mark.parametrize("target", ["folder", "file"])
def test_nothing_is_loaded_that_others_can_write_to(target, mode, warm_cache):
    path = warm_cache if target == "folder" else cache.ensure_built()
    path.chmod(mode)
    with pytest.raises(ShimError, match="other users can write to") as refusal:
        cache.ensure_built()
    assert str(path) in str(refusal.value)


def test_nothing_is_loaded_from_a_folder_that_others_can_replace(warm_cache):
    warm_cache.parent.chmod(0o777)
    with pytest.raises(ShimError, match="any user can replace it"):
        cache.ensure_built()
    warm_cache.parent.chmod(0o1777)
    assert cache.ensure_built().parent == warm_cache


def test_nothing_is_loaded_from_another_users_folder(warm_cache, monkeypatch):
    if os.geteuid() == 0:
        os.chown(warm_cache, 54321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(ShimError, match="belongs to another user"):
        cache.ensure_built()


def test_a_cache_that_is_not_a_folder_is_named(cold_cache):
    cold_cache.touch()
    with pytest.raises(ShimError, match=r"a cache with spaces.*UCC_RS_CACHE_DIR"):
        cache.ensure_built()


@pytest.mark.slow
def test_a_damaged_shim_says_how_to_replace_it(warm_cache):
    library = cache.ensure_built()
    library.write_bytes(b"")
    result = subprocess.run(BUILD, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"Delete {library} and run `ucc-rs build`" in result.stderr
