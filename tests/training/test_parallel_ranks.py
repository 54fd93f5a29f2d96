"""`ucc_rs.ranks` against the real frameworks, and what the profilers get from it."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from harness import megatron_gpt
from harness.commands import UCC_RS, run
from harness.placement import one_host
from ucc_rs import ranks


@pytest.fixture(scope="module")
def eight_ranks(new_job):
    job = new_job(one_host(8))
    yield job
    job.stop()


def place_in(group):
    return dist.get_rank(group), dist.get_world_size(group)


def variables_for(coordinates):
    return {
        f"{name.upper()}_{end}": str(value)
        for name, place in coordinates.items()
        for end, value in zip(("RANK", "WORLD_SIZE"), place, strict=True)
    }


@pytest.mark.parametrize("sizes", [{"pp": 2, "dp": 2, "cp": 1, "tp": 2}, {"ep": 4, "dp": 2}])
def test_a_mesh_gives_the_coordinates_of_a_device_mesh(eight_ranks, sizes):
    text = ",".join(f"{name}={size}" for name, size in sizes.items())

    @eight_ranks.run
    def places(rank, size):
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        expected = {name: place_in(mesh.get_group(name)) for name in sizes}
        assert ranks.coordinates(mesh) == ranks.coordinates(text) == expected
        assert ranks.coordinates(mesh["dp"]) == {"dp": expected["dp"]}
        return expected

    for rank, place in enumerate(places):
        output = run(UCC_RS, "exec", "--mesh", text, "--", "env", RANK=rank, WORLD_SIZE=8).stdout
        assert {"=".join(pair) for pair in variables_for(place).items()} <= set(output.splitlines())


def test_a_device_mesh_may_hold_some_ranks_in_any_order(eight_ranks):
    @eight_ranks.run
    def _(rank, size):
        mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "tp"))
        if rank < 4:
            assert ranks.coordinates(mesh) == {"dp": (rank % 2, 2), "tp": (rank // 2, 2)}
        else:
            with pytest.raises(ValueError, match="not in the DeviceMesh"):
                ranks.coordinates(mesh)
        with pytest.raises(ValueError, match="mesh_dim_names"):
            ranks.coordinates(init_device_mesh("cpu", (8,)))


@pytest.mark.parametrize(
    "sizes", [{"dp_replicate": 2, "dp_shard": 2, "tp": 2}, {"dp_shard": 2, "cp": 2, "tp": 2}]
)
def test_accelerates_config_gives_the_coordinates_of_the_mesh_that_it_builds(eight_ranks, sizes):
    @eight_ranks.run
    def _(rank, size):
        from accelerate import ParallelismConfig

        # The default handler needs transformers, and plays no part in the mesh.
        options = {f"{name}_size": size for name, size in sizes.items()}
        config = ParallelismConfig(tp_handler=object(), **options)
        found, mesh = ranks.coordinates(config), config.build_device_mesh("cpu")
        expected = {name: place_in(mesh[name].get_group()) for name in [*sizes, "dp"]}
        assert {name: place for name, place in found.items() if place.size > 1} == expected
        assert ranks.coordinates(mesh) == expected
        assert ranks.coordinates(ParallelismConfig())["dp"] == (rank, 8)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("pp", "cp", "tp", "order", "text"),
    [
        (2, 1, 2, "tp-cp-ep-dp-pp", "pp=2,dp=-1,cp=1,tp=2"),
        (1, 2, 2, "tp-cp-ep-dp-pp", "pp=1,dp=-1,cp=2,tp=2"),
        (2, 1, 2, "tp-cp-ep-pp-dp", "dp=-1,pp=2,cp=1,tp=2"),
    ],
)
def test_megatrons_state_gives_the_ranks_of_its_groups(eight_ranks, pp, cp, tp, order, text):
    def compare(rank, size):
        state = megatron_gpt.megatron().parallel_state
        with pytest.raises(ValueError, match="initialize_model_parallel"):
            ranks.coordinates(state)
        state.initialize_model_parallel(
            tp, pp, context_parallel_size=cp, order=order, create_gloo_process_groups=False
        )
        expected = {
            "pp": place_in(state.get_pipeline_model_parallel_group()),
            "dp": place_in(state.get_data_parallel_group()),
            "cp": place_in(state.get_context_parallel_group()),
            "tp": place_in(state.get_tensor_model_parallel_group()),
        }
        assert ranks.coordinates(text) == expected
        assert ranks.coordinates(state) == ranks.coordinates() == {**expected, "ep": (0, 1)}
        dist.barrier()
        state.destroy_model_parallel()

    eight_ranks.run(compare, seconds=180)


def test_only_export_env_sets_variables(fresh):
    @fresh(2).run
    def _(rank, size):
        before = dict(os.environ)
        assert ranks.coordinates() == {"dp": (rank, 2)}
        ranks.annotate("pp=2")
        assert dict(os.environ) == before
        expected = {
            "PP_RANK": str(rank),
            "PP_WORLD_SIZE": "2",
            "TP_RANK": "0",
            "TP_WORLD_SIZE": "1",
        }
        assert ranks.export_env("pp=2,tp=1") == expected
        assert dict(os.environ) == before | expected
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="2")
        assert ranks.coordinates() == {"pp": (rank, 2), "tp": (0, 1)}


def test_a_source_that_does_not_fit_is_refused():
    with pytest.raises(TypeError, match="not from a dict"):
        ranks.coordinates({"dp": 1})
    with pytest.raises(ValueError, match="multiplies to 9"):
        ranks.export_env("dp=3,tp=3")
    assert "TP_RANK" not in os.environ


def test_running_and_later_traces_of_pytorchs_profiler_carry_the_ranks(fresh, tmp_path):
    @fresh(2).run
    def _(rank, size):
        label, traces = f"parallel_ranks: dp=0/1 tp={rank}/2", []

        def keep(profiler):
            path = tmp_path / f"{rank}-{len(traces)}.json"
            profiler.export_chrome_trace(str(path))
            traces.append(json.loads(path.read_text()))

        options = {"activities": [torch.profiler.ProfilerActivity.CPU], "on_trace_ready": keep}
        with torch.profiler.profile(**options):
            assert ranks.annotate("dp=1,tp=2") == label
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=2)
        with torch.profiler.profile(schedule=schedule, **options) as profiler:
            for _ in range(6):
                profiler.step()

        assert len(traces) == 3
        for trace in traces:
            expected = {"dp": {"rank": 0, "size": 1}, "tp": {"rank": rank, "size": 2}}
            assert trace["parallel_ranks"] == expected
            assert [event.get("name") for event in trace["traceEvents"]].count(label) == 1


@pytest.mark.slow
def test_a_tool_that_listens_to_nvtx_or_itt_gets_the_ranks_that_exec_gave(tmp_path):
    collector = tmp_path / "collector.so"
    source = Path(__file__).with_name("collector.cpp")
    run("c++", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-o", collector)
    script = "import ucc_rs; ucc_rs.ranks.annotate()"
    result = run(
        *(UCC_RS, "exec", "--mesh", "pp=2,dp=-1", "--", sys.executable, "-c", script),
        RANK=5,
        WORLD_SIZE=8,
        NVTX_INJECTION64_PATH=collector,
        INTEL_LIBITTNOTIFY64=collector,
        INTEL_ITTNOTIFY_GROUPS="structure",
    )
    built_with = {"NVTX": torch.version.cuda, "ITT": torch.profiler.itt.is_available()}
    expected = [f"{api} parallel_ranks: pp=1/2 dp=1/4" for api, has in built_with.items() if has]
    assert result.stdout.splitlines() == expected


def test_a_second_export_replaces_the_first(fresh):
    @fresh(2).run
    def _(rank, size):
        ranks.export_env("pp=2")
        ranks.export_env("tp=2")
        assert ranks.coordinates() == {"tp": (rank, 2)}
