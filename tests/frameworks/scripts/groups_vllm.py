"""Calls vLLM's `GroupCoordinator`, and a stateless group, which has a store of its own."""

import datetime
import socket

import coordinator
import torch.distributed as dist
import workload
from vllm.distributed import parallel_state, utils

rank, size = workload.RANK, workload.WORLD_SIZE
rows = workload.own_batches(workload.flag_parser().parse_args())[0]
parallel_state.init_distributed_environment(size, rank, "env://", rank, backend="gloo")
group = parallel_state.init_model_parallel_group(
    [list(range(size))], rank, "gloo", use_message_queue_broadcaster=True, group_name="tp"
)
results = coordinator.exercise(group, rows)

listener = socket.create_server(("127.0.0.1", 0)) if rank == 0 else None
host, port = group.broadcast_object(listener and listener.getsockname())
stateless = utils.stateless_init_torch_distributed_process_group(
    host, port, rank, size, "gloo", listen_socket=listener
)
utils.set_gloo_backend_timeout(stateless, datetime.timedelta(minutes=1))
results["stateless sum"] = rows.clone()
dist.all_reduce(results["stateless sum"], group=stateless)
results["sum by messages"] = utils.cpu_all_reduce_(rows.clone(), stateless)
workload.report(results, workload.Clock())

utils.stateless_destroy_torch_distributed_process_group(stateless)
group.destroy()
parallel_state.destroy_distributed_environment()
