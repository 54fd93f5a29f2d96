// Running ATen where Python must not run.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace ucc_rs {

// While this lives, operations on plain tensors go straight to their kernels, whatever the thread
// has switched on: dispatch modes, autograd, autocast, inference mode or a profiler.
class PlainAten {
  c10::InferenceMode normal_tensors_{false};
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard unobserved_;
};

}  // namespace ucc_rs
