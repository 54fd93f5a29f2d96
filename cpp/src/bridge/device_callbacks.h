// How the engine reaches a Queue.
#pragma once

#include <bridge.h>

#include "device/stream.h"

namespace ucc_rs {

// Mirrors `StreamTable` in rust/bridge/src/stream.rs, field for field.
struct StreamTable {
  void (*release)(Queue*) noexcept;
  void (*device)(Queue&, rust::String& name) noexcept;
  bool (*native_handle)(Queue&, void*& handle, rust::String& error) noexcept;
  bool (*allocate)(Queue&, bool is_pinned, size_t bytes, void*& address, at::Tensor*& block,
                   rust::String& error) noexcept;
  void (*free)(at::Tensor* block) noexcept;
  bool (*copy)(Queue&, const bridge::Span& to, bool to_device, const bridge::Span& from,
               bool from_device, rust::String& error) noexcept;
  // The first span is the output.
  bool (*reduce)(Queue&, const bridge::Span* spans, size_t count, bridge::DType dtype,
                 bridge::ReduceOp op, rust::String& error) noexcept;
  bool (*mark)(Queue&, uint64_t& mark, rust::String& error) noexcept;
  bool (*has_passed)(Queue&, uint64_t mark, bool& has_passed, rust::String& error) noexcept;
};

extern const StreamTable kStreamCallbacks;

}  // namespace ucc_rs
