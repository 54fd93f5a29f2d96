// Everything that differs between the supported versions of PyTorch.
#pragma once

#include <torch/headeronly/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
#error "ucc_rs needs PyTorch 2.11 or newer"
#endif

// Marks a method that PyTorch 2.11 lacks. It overrides the base method in whichever version has
// one; the compiler checks that only where the method is known to exist.
//
// The `_base` methods need no mark: versions that renamed them to `_single` forward to them.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
#define UCC_RS_OVERRIDE_IF_PRESENT override
#else
#define UCC_RS_OVERRIDE_IF_PRESENT
#endif

#ifdef RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP
#define UCC_RS_RECORD_PARAM_COMMS(is_async, ...) \
  RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP(__VA_ARGS__, is_async)
#else
#define UCC_RS_RECORD_PARAM_COMMS(is_async, ...) \
  static_cast<void>(is_async);                   \
  RECORD_PARAM_COMMS_DATA(__VA_ARGS__)
#endif

namespace ucc_rs {

// Newer versions drop "NCCL" from the name, and keep this one as an alias.
using PremulFactor = c10d::NCCLPreMulSumSupplement;

// Only newer versions can ask any vendor's runtime whether a stream is being captured.
template <typename Runtime>
bool reports_capture([[maybe_unused]] const Runtime& runtime, [[maybe_unused]] c10::Stream stream) {
  if constexpr (requires { runtime.isStreamCapturing(stream); }) {
    return runtime.isStreamCapturing(stream);
  }
  return false;
}

}  // namespace ucc_rs
