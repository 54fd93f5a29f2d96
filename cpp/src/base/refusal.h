// How a check rejects a call's arguments.
#pragma once

#include <c10/util/StringUtil.h>

#include <cstdint>
#include <ostream>
#include <stdexcept>

namespace ucc_rs {

// Reaches the user as a ValueError, after the backend has added the operation and the group.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Builds its message only on failure.
#define UCC_RS_REQUIRE(condition, ...)                  \
  do {                                                  \
    if (!(condition)) [[unlikely]] {                    \
      throw ::ucc_rs::Refusal(::c10::str(__VA_ARGS__)); \
    }                                                   \
  } while (false)

// An argument as torch.distributed's functions name it, such as `tensor_list[2]`.
struct Argument {
  Argument(const char* name, int64_t index = -1) : name(name), index(index) {}

  const char* name;
  int64_t index;
};

inline std::ostream& operator<<(std::ostream& out, const Argument& argument) {
  out << '`' << argument.name;
  if (argument.index >= 0) {
    out << '[' << argument.index << ']';
  }
  return out << '`';
}

}  // namespace ucc_rs
