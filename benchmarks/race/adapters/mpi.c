// Any MPI, with its own defaults.
#include <mpi.h>

#include "adapter.h"

static int my_rank, ranks;

int adapter_open(int rank, int size, all_gather_fn all_gather, void* oob_state) {
  (void)all_gather;
  (void)oob_state;
  return MPI_Init(NULL, NULL) || MPI_Comm_rank(MPI_COMM_WORLD, &my_rank) ||
         MPI_Comm_size(MPI_COMM_WORLD, &ranks) || my_rank != rank || ranks != size;
}

static int send_recv(float* data, int count) {
  if ((my_rank ^ 1) >= ranks) {
    return MPI_SUCCESS;
  }
  if (my_rank % 2 == 0) {
    return MPI_Send(data, count, MPI_FLOAT, my_rank + 1, 0, MPI_COMM_WORLD);
  }
  return MPI_Recv(data, count, MPI_FLOAT, my_rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int adapter_run(enum operation operation, float* input, float* output, size_t count) {
  const int n = (int)count;
  const MPI_Comm world = MPI_COMM_WORLD;
  switch (operation) {
    case ALL_REDUCE: return MPI_Allreduce(MPI_IN_PLACE, input, n, MPI_FLOAT, MPI_SUM, world);
    case REDUCE_SCATTER:
      return MPI_Reduce_scatter_block(input, output, n, MPI_FLOAT, MPI_SUM, world);
    case ALL_GATHER: return MPI_Allgather(input, n, MPI_FLOAT, output, n, MPI_FLOAT, world);
    case ALL_TO_ALL: return MPI_Alltoall(input, n, MPI_FLOAT, output, n, MPI_FLOAT, world);
    case BROADCAST: return MPI_Bcast(input, n, MPI_FLOAT, 0, world);
    case SEND_RECV: return send_recv(input, n);
  }
  return MPI_ERR_OP;
}

int adapter_close(void) {
  return MPI_Finalize();
}
