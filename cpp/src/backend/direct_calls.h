// Blocking calls from Python that go straight to a backend, for ucc_rs.Communicator.
#pragma once

#include <pybind11/pybind11.h>

namespace ucc_rs {

void bind_direct_calls(pybind11::module_& module);

}  // namespace ucc_rs
