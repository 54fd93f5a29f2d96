// Checks that several operations share. Each throws a Refusal.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "base/refusal.h"

namespace ucc_rs {

// c10d wraps most arguments in a list, from the days when one process drove several devices.
template <typename T>
const T& only(const std::vector<T>& list, const char* name) {
  UCC_RS_REQUIRE(list.size() == 1, Argument(name), " was given ", list.size(),
                 " times. Pass exactly one for each process.");
  return list.front();
}

inline size_t checked_rank(int64_t rank, int size, const char* name) {
  UCC_RS_REQUIRE(rank >= 0 && rank < size, Argument(name), " is ", rank,
                 ", which is out of range. Pass one of the group's ranks, 0 to ", size - 1, ".");
  return static_cast<size_t>(rank);
}

template <typename T>
const std::vector<T>& one_per_rank(const std::vector<T>& list, int size, const char* name) {
  UCC_RS_REQUIRE(std::ssize(list) == size, Argument(name), " has length ", list.size(),
                 ", but the group has ", size, " ranks. Pass one entry for each rank.");
  return list;
}

inline void require_same_length(size_t length, const char* name, size_t other_length,
                                const char* other_name) {
  UCC_RS_REQUIRE(length == other_length, Argument(name), " has length ", length, " but ",
                 Argument(other_name), " has length ", other_length, ". Give them one length.");
}

inline void require_same_numel(const at::Tensor& tensor, Argument argument, const at::Tensor& other,
                               Argument other_argument) {
  UCC_RS_REQUIRE(tensor.numel() == other.numel(), argument, " has ", tensor.numel(),
                 " elements but ", other_argument, " has ", other.numel(),
                 ". Give them the same size.");
}

inline void require_part_per_rank(const at::Tensor& whole, Argument argument,
                                  const at::Tensor& part, Argument part_argument, int size) {
  UCC_RS_REQUIRE(whole.numel() == part.numel() * size, argument, " has ", whole.numel(),
                 " elements. It must have ", part.numel() * size, ": the ", part.numel(), " of ",
                 part_argument, " for each of the ", size, " ranks.");
}

}  // namespace ucc_rs
