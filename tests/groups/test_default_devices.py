"""Where PyTorch picks a device for us, it picks the one that the data is on.

The expected values are Gloo's: `--backend gloo` runs the tests that take `world` on it.
"""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from harness.rank import join_world

pytestmark = [pytest.mark.ranks(2), pytest.mark.one_host]

CPU = torch.device("cpu")
WHOLE = torch.arange(8.0).view(4, 2)


def sharded(owners, content=WHOLE, group=None):
    spec = ChunkShardingSpec(0, [f"rank:{owner}/cpu" for owner in owners])
    tensor = sharded_tensor.empty(spec, content.shape, process_group=group)
    for shard in tensor.local_shards():
        shard.tensor.copy_(content.chunk(len(owners))[owners.index(dist.get_rank())])
    return tensor


def held_by_rank_0_on(device):
    """What another rank has of such a tensor, which it can make without that device."""
    shard = sharded_tensor.ShardMetadata([0], [4], f"rank:0/{device}")
    metadata = sharded_tensor.ShardedTensorMetadata([shard], torch.Size([4]))
    return sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata([], metadata)


def assert_gathers_whole(tensor, root=0):
    out = torch.zeros(4, 2) if dist.get_rank() == root else None
    tensor.gather(root, out)
    assert out is None or torch.equal(out, WHOLE)


def device_of_gather(tensor, out=None):
    with (
        mock.patch.object(dist, "gather", side_effect=InterruptedError) as gather,
        pytest.raises(InterruptedError),
    ):
        tensor.gather(out=out)
    return gather.call_args.kwargs["tensor"].device


@pytest.mark.slow
@pytest.mark.parametrize("root", [0, 1])
@pytest.mark.parametrize("owners", [[0, 1], [0]], ids=["both", "one"])
def test_shards_on_the_cpu_are_gathered(world, owners, root):
    world.run(lambda rank, size: assert_gathers_whole(sharded(owners), root))


def test_a_rank_with_no_shard_has_its_tensor_on_the_cpu(world):
    assert world.run(lambda rank, size: sharded([0]).device) == [CPU, CPU]


def test_a_rank_with_no_shard_converts_its_tensor_on_the_cpu(world):
    @world.run
    def _(rank, size):
        tensor = sharded([0])
        assert tensor.to("cpu") is tensor
        doubles = tensor.to(torch.float64)
        assert doubles.dtype == torch.float64
        assert [each.placement.device() for each in doubles.metadata().shards_metadata] == [CPU]
        assert_gathers_whole(doubles)
        other = dist.new_group()
        assert tensor.to(copy=True, process_group=other)._process_group is other
        dist.destroy_process_group(other)


def test_a_rank_with_no_shard_loads_a_checkpoint(world, tmp_path):
    @world.run
    def _(rank, size):
        dcp.save({"weight": sharded([0])}, checkpoint_id=tmp_path)
        state = {"weight": sharded([0], torch.zeros(4, 2))}
        dcp.load(state, checkpoint_id=tmp_path)
        assert_gathers_whole(state["weight"])


def test_a_model_with_no_storage_is_loaded_onto_the_cpu(world):
    @world.run
    def _(rank, size):
        model = torch.nn.Linear(2, 4, bias=False, device="meta")
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if rank else {"weight": WHOLE}, options=options)
        assert torch.equal(model.weight, WHOLE)


def test_the_sharded_state_of_fsdp1_is_gathered(world):
    @world.run
    def _(rank, size):
        layer = torch.nn.Linear(2, 4, bias=False)
        layer.load_state_dict({"weight": WHOLE})
        model = FullyShardedDataParallel(layer, device_id=CPU)
        with model.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            assert_gathers_whole(model.state_dict()["weight"])


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_every_name_of_the_backend_keeps_shards_on_the_cpu(fresh, debug):
    def join(rank, size):
        import ucc_rs

        ucc_rs.megatron.enable()
        dist.set_debug_level_from_env()
        join_world(backend="gloo")
        for backend in ("ucc", "ucc_rs", "cpu:ucc_rs", "cpu:ucc_rs,cuda:gloo", "gloo"):
            tensor = sharded([0], group=dist.new_group(backend=backend))
            assert tensor.device == CPU and tensor.to("cpu") is tensor
            assert_gathers_whole(tensor)
        assert not torch.cuda.is_initialized()

    fresh(2, join=False, TORCH_DISTRIBUTED_DEBUG=debug).run(join)


def test_tensors_on_an_accelerator_stay_there(fresh):
    @fresh(2).run
    def _(rank, size):
        # "meta" stands for an accelerator that is not CUDA, which comes first in our list.
        on_cpu = sharded([0, 1])
        in_mixed_group = sharded([0, 1], group=dist.new_group(backend="cpu:ucc_rs,cuda:gloo"))
        if rank == 0:
            out = torch.empty(4, 2, device="meta")
            assert device_of_gather(on_cpu, out) == out.device
            # The other ranks cannot know of `out`, and all must call the same backend.
            assert device_of_gather(in_mixed_group, out) == CPU
        else:
            assert device_of_gather(held_by_rank_0_on("meta")).type == "meta"
            with mock.patch.object(torch.cuda, "current_device", lambda: "cuda:3"):
                assert held_by_rank_0_on("cuda:0").device == torch.device("cuda:3")


@pytest.mark.slow
def test_sharded_tensors_may_be_imported_after_the_group_is_made():
    script = """
import torch, torch.distributed as dist, ucc_rs
dist.init_process_group("ucc_rs", store=dist.HashStore(), rank=0, world_size=1)
from torch.distributed._shard import sharded_tensor, sharding_spec
out = torch.zeros(2)
sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 2).gather(0, out)
assert out.tolist() == [1, 1] and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
