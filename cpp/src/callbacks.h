// Everything that the Rust side calls in C++.
#pragma once

#include <bridge.h>

#include <exception>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace ucc_rs {

// What the store callbacks work on while a team forms.
struct Rendezvous {
  c10d::Store& store;
  // What a signal handler raised, to be thrown once Rust has returned.
  std::exception_ptr interruption = nullptr;
};

// The address of the table of callbacks, which lives for ever.
size_t callback_table();

}  // namespace ucc_rs
