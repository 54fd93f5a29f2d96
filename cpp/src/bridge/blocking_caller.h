// The thread that makes a blocking call, as the engine's BlockingCaller.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>

#include "base/interpreter.h"
#include "base/openmp.h"

namespace ucc_rs {

class BlockingCaller {
 public:
  bool has_stopped_waiting() noexcept { return interruption_.check(); }
  const std::exception_ptr& interruption() const { return interruption_.raised(); }

  size_t intra_op_threads() const { return at::get_num_threads(); }

  // `work` is a ParallelFunc. at::parallel_for is a template, which is serial unless it is compiled
  // with the OpenMP that PyTorch was.
  void parallel_for(size_t parts, size_t work, size_t context) const {
    end_openmp_team_before_forks();
    const auto status =
        torch_parallel_for(0, parts, /*grain_size=*/1, reinterpret_cast<ParallelFunc>(work),
                           reinterpret_cast<void*>(context));
    TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "PyTorch's intra-op threads have failed");
  }

 private:
  Interruption interruption_;
};

}  // namespace ucc_rs
