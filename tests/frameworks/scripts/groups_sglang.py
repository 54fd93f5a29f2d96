"""Calls SGLang's `GroupCoordinator`."""

import coordinator
import workload
from sglang.srt.distributed import parallel_state

rank, size = workload.RANK, workload.WORLD_SIZE
rows = workload.own_batches(workload.flag_parser().parse_args())[0]
parallel_state.init_distributed_environment(size, rank, "env://", rank, backend="gloo")
workload.report(coordinator.exercise(parallel_state.get_world_group(), rows), workload.Clock())
parallel_state.destroy_distributed_environment()
