// Keeps exceptions from crossing into Rust.
#pragma once

#include <bridge.h>
#include <c10/util/Exception.h>

#include <optional>
#include <string>

namespace ucc_rs {

inline constexpr const char* kOutOfMemoryHint =
    "The process is out of memory: raise `ulimit -v` or the container's memory limit.";

// The text of the exception, if `body` throws one.
template <typename Body>
std::optional<rust::String> catch_exception(const Body& body) noexcept {
  try {
    body();
    return std::nullopt;
  } catch (const c10::Error& thrown) {
    // PyTorch's CPU allocator throws a plain c10::Error, which can be recognised only by its text.
    const std::string text = thrown.what_without_backtrace();
    const bool lacks_memory = text.find("can't allocate memory") != std::string::npos;
    return rust::String::lossy(lacks_memory ? text + ". " + kOutOfMemoryHint : text);
  } catch (const std::bad_alloc&) {
    return kOutOfMemoryHint;
  } catch (const std::exception& thrown) {
    return rust::String::lossy(thrown.what());
  } catch (...) {
    return "an unknown C++ exception was thrown";
  }
}

}  // namespace ucc_rs
