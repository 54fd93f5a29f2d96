// What the race needs from a rival library. src/peer.rs loads these functions.
#pragma once

#include <stddef.h>

// In the order of `Operation` in src/cell.rs.
enum operation { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, BROADCAST, SEND_RECV };

// Copies each rank's `bytes` bytes at `mine` into everyone's `all`.
typedef void (*all_gather_fn)(void* track, const void* mine, void* all, size_t bytes);

// Each returns 0 on success.
int peer_open(int rank, int size, all_gather_fn all_gather, void* track);
// One blocking call on float32. `count` is the elements of one rank's part. all_reduce, broadcast
// and send/recv work in place on `input`.
int peer_run(enum operation operation, float* input, float* output, size_t count);
int peer_close(void);
