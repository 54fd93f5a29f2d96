#include "work/finished_work.h"

#include <ATen/core/jit_type.h>

namespace ucc_rs {

RootPtr FinishedWork::future_root() const {
  if (!ending_.team) {
    return nullptr;
  }
  return std::make_shared<FutureRoot>(ending_.team->finished_root(ending_.sequence),
                                      bridge::Caller{});
}

std::vector<at::Tensor> FinishedWork::result() {
  wait();
  return {value_.begin(), value_.end()};
}

bool FinishedWork::wait(std::chrono::milliseconds /*timeout*/) {
  if (ending_.error) {
    std::rethrow_exception(ending_.error);
  }
  return true;
}

FuturePtr FinishedWork::getFuture() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  if (ending_.error) {
    future->setError(ending_.error);
  } else {
    future->markCompleted(c10::IValue(result()));
  }
  return future;
}

}  // namespace ucc_rs
