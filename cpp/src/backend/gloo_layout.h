// Keeps PyTorch from crashing where it takes one of our backends for a ProcessGroupGloo.
#pragma once

#include <array>
#include <cstddef>

namespace ucc_rs {

// If a group is named "gloo", DDP's Logger::set_env_variables casts its backend to ProcessGroupGloo
// with no check, and reads `options_->threads`. We cannot derive from that class: it starts Gloo,
// and PyTorch's wheels lack Gloo's headers.
//
// So this is a backend's first member. Wherever `options_` lies among that class's first fields
// (it is the third word, on 2.11 and 2.16), it leads to zeros, and DDP logs no threads.
class GlooLayout {
 public:
  GlooLayout() { words_.fill(kZeros); }

 private:
  alignas(std::max_align_t) static constexpr std::byte kZeros[1024] = {};
  std::array<const void*, 16> words_;
};

}  // namespace ucc_rs
