// ucc_rs for C++ programs. `ucc-rs build --cmake` prints the folder of its CMake package.
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace ucc_rs {

// Makes this process's backend in a group of `size` ranks, which meet in `store`. It returns when
// all have called it. `timeout` bounds that wait, and later each call's wait for another rank.
//
// Throws c10::ValueError for a bad argument or UCC_RS_* variable, and c10::DistBackendError, which
// names the rank at fault, if the group cannot form.
[[gnu::visibility("default")]] c10::intrusive_ptr<c10d::Backend> create_backend(
    c10::intrusive_ptr<c10d::Store> store, int rank, int size,
    std::chrono::milliseconds timeout = kBackendDefaultTimeout);

}  // namespace ucc_rs
