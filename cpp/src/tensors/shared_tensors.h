// Tensors in memory that the other ranks of the host can map.
#pragma once

#include <ATen/core/Tensor.h>

namespace ucc_rs {

enum class Lifetime {
  // The user's own tensor, whose memory goes back to the system when it is freed.
  kLasting,
  // A buffer of DDP or FSDP2, which may be asked for again at once.
  kTransient,
};

// An uninitialised CPU tensor. Where its memory cannot be shared, it is an ordinary one.
at::Tensor shared_empty(at::IntArrayRef sizes, at::ScalarType type, Lifetime lifetime);

}  // namespace ucc_rs
