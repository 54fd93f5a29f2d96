// The Work and the Future that Python sees.
#pragma once

#include <pybind11/pybind11.h>

namespace ucc_rs {

void bind_futures(pybind11::module_& module);

}  // namespace ucc_rs
