// Everything that the Rust side calls in C++.
#pragma once

#include <bridge.h>

namespace ucc_rs {

// The address of the table of callbacks, which lives for ever.
size_t callback_table();

}  // namespace ucc_rs
