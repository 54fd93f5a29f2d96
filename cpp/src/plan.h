// What a call does, and the memory that it does it in.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>
#include <c10/util/SmallVector.h>

namespace ucc_rs {

// A plan is built on the posting thread and destroyed outside the engine. In between, the engine
// calls next_step() and finish() under its lock, where nothing may take the GIL. Dropping a
// reference to a user's tensor or storage can take it, so those two never do.
class Plan {
 public:
  using Tensors = c10::SmallVector<at::Tensor, 1>;

  virtual ~Plan() = default;

  // The spans that the step points to stay valid until the next call.
  virtual bridge::Step next_step() = 0;

  // All data has arrived: leaves the results in the user's tensors.
  virtual void finish() = 0;

  // What the profiler shows.
  const Tensors& inputs() const { return inputs_; }

  // The value of the call's future.
  const Tensors& results() const { return results_; }

 protected:
  Tensors inputs_;
  Tensors results_;
};

}  // namespace ucc_rs
