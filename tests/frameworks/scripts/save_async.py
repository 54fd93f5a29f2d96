"""Saves sharded checkpoints through `async_save`'s own processes, and loads the last one whole."""

import multiprocessing

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workload
from torch.distributed.checkpoint import _async_process_executor
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def main():
    flags = workload.flag_parser().parse_args()
    clock = workload.Clock()
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (workload.WORLD_SIZE,))
    whole = workload.perceptron(flags.width).state_dict()
    for step in range(flags.steps):
        saved = {name: tensor + step for name, tensor in whole.items()}
        dcp.async_save(
            {name: distribute_tensor(tensor, mesh, [Shard(0)]) for name, tensor in saved.items()},
            checkpoint_id="checkpoint",
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        ).result()
        clock.tick()

    loaded = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
    dcp.load(loaded, checkpoint_id="checkpoint")
    [writer] = multiprocessing.active_children()
    workload.report({"saved": saved, "loaded": loaded}, clock, writer.pid)
    # PyTorch has no public way to end the writer, and at exit kills it with its group still open.
    _async_process_executor._CHECKPOINT_PROCESS = None
    dist.destroy_process_group()


# The writer is spawned, and so imports this file.
if __name__ == "__main__":
    main()
