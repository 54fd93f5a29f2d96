// What the benchmark needs from another library. src/adapter.rs loads these functions.
#pragma once

#include <stddef.h>

// In the order of `Operation` in src/case.rs.
enum operation { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, BROADCAST, SEND_RECV };

// Copies each rank's `bytes` bytes at `mine` into everyone's `all`.
typedef void (*all_gather_fn)(void* oob_state, const void* mine, void* all, size_t bytes);

// Each returns 0 on success.
int adapter_open(int rank, int size, all_gather_fn all_gather, void* oob_state);
// One blocking call on float32. `count` is the elements of one rank's part. all_reduce, broadcast
// and send/recv work in place on `input`.
int adapter_run(enum operation operation, float* input, float* output, size_t count);
int adapter_close(void);
