// libucc with its own defaults, and a request per call as in PyTorch's UCC backend.
#include <ucc/api/ucc.h>

#include "adapter.h"

static all_gather_fn gather;
static size_t ranks;
static ucc_lib_h library;
static ucc_context_h context;
static ucc_team_h team;

static ucc_status_t exchange(void* mine, void* all, size_t bytes, void* oob_state, void** request) {
  gather(oob_state, mine, all, bytes);
  *request = oob_state;
  return UCC_OK;
}

static ucc_status_t has_ended(void* request) {
  (void)request;
  return UCC_OK;
}

int adapter_open(int rank, int size, all_gather_fn all_gather, void* oob_state) {
  gather = all_gather;
  ranks = (size_t)size;
  const ucc_oob_coll_t oob = {exchange,  has_ended,      has_ended,
                              oob_state, (uint32_t)size, (uint32_t)rank};
  const ucc_lib_params_t library_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                           .thread_mode = UCC_THREAD_SINGLE};
  const ucc_context_params_t context_params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob};
  const ucc_team_params_t team_params = {
      .mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE,
      .oob = oob,
      .ep = (uint64_t)rank,
      .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG};
  ucc_lib_config_h library_config;
  ucc_context_config_h context_config;
  if (ucc_lib_config_read(NULL, NULL, &library_config) ||
      ucc_init(&library_params, library_config, &library) ||
      ucc_context_config_read(library, NULL, &context_config) ||
      ucc_context_create(library, &context_params, context_config, &context) ||
      ucc_team_create_post(&context, 1, &team_params, &team)) {
    return 1;
  }
  ucc_context_config_release(context_config);
  ucc_lib_config_release(library_config);
  ucc_status_t status;
  while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) {
    ucc_context_progress(context);
  }
  return status;
}

static ucc_coll_buffer_info_t floats(float* data, size_t count) {
  return (ucc_coll_buffer_info_t){data, count, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST};
}

int adapter_run(enum operation operation, float* input, float* output, size_t count) {
  ucc_coll_args_t args = {.op = UCC_OP_SUM};
  switch (operation) {
    case ALL_REDUCE:
      args.coll_type = UCC_COLL_TYPE_ALLREDUCE;
      args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
      args.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
      args.src.info = args.dst.info = floats(input, count);
      break;
    case REDUCE_SCATTER:
      args.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER;
      args.src.info = floats(input, count * ranks);
      args.dst.info = floats(output, count);
      break;
    case ALL_GATHER:
      args.coll_type = UCC_COLL_TYPE_ALLGATHER;
      args.src.info = floats(input, count);
      args.dst.info = floats(output, count * ranks);
      break;
    case ALL_TO_ALL:
      args.coll_type = UCC_COLL_TYPE_ALLTOALL;
      args.src.info = floats(input, count * ranks);
      args.dst.info = floats(output, count * ranks);
      break;
    case BROADCAST:
      args.coll_type = UCC_COLL_TYPE_BCAST;
      args.src.info = floats(input, count);
      break;
    case SEND_RECV: return UCC_ERR_NOT_SUPPORTED;
  }
  ucc_coll_req_h request;
  if (ucc_collective_init(&args, &request, team) || ucc_collective_post(request)) {
    return 1;
  }
  ucc_status_t status;
  while ((status = ucc_collective_test(request)) > UCC_OK) {
    ucc_context_progress(context);
  }
  return status || ucc_collective_finalize(request);
}

int adapter_close(void) {
  ucc_status_t status;
  do {
    status = ucc_team_destroy(team);
  } while (status == UCC_INPROGRESS);
  return status || ucc_context_destroy(context) || ucc_finalize(library);
}
