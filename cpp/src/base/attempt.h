// Keeps exceptions from crossing into Rust.
#pragma once

#include <bridge.h>
#include <c10/util/Exception.h>

#include <string>

namespace ucc_rs {

inline constexpr const char* kMemoryCure =
    "The process is out of memory: raise `ulimit -v` or the container's memory limit.";

// PyTorch's CPU allocator throws a plain c10::Error, which only its text gives away.
inline std::string with_cure(const std::string& message) {
  const bool lacks_memory = message.find("can't allocate memory") != std::string::npos;
  return lacks_memory ? message + ". " + kMemoryCure : message;
}

// Returns false after filling in `error`, if `body` throws.
template <typename Body>
bool attempt(rust::String& error, const Body& body) noexcept {
  try {
    body();
    return true;
  } catch (const c10::Error& thrown) {
    error = rust::String::lossy(with_cure(thrown.what_without_backtrace()));
  } catch (const std::bad_alloc&) {
    error = kMemoryCure;
  } catch (const std::exception& thrown) {
    error = rust::String::lossy(thrown.what());
  } catch (...) {
    error = "an unknown C++ exception was thrown";
  }
  return false;
}

}  // namespace ucc_rs
