// The Python module `_shim`.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/backend.h"
#include "backend/lazy_views.h"
#include "tensors/shared_tensors.h"
#include "work/python_future.h"

namespace ucc_rs {
namespace {

namespace py = pybind11;
using OptionsPtr = c10::intrusive_ptr<GroupOptions>;

void set_engine(GroupOptions& options, std::optional<std::string> engine) {
  try {
    if (engine) {
      bridge::check_engine(*engine);
    }
  } catch (const rust::Error& error) {
    throw py::value_error(error.what());
  }
  options.engine = std::move(engine);
}

OptionsPtr make_options(std::optional<std::string> engine, std::optional<bool> deterministic) {
  auto options = c10::make_intrusive<GroupOptions>();
  set_engine(*options, std::move(engine));
  options->deterministic = deterministic;
  return options;
}

c10::intrusive_ptr<Backend> create(const c10d::DistributedBackendOptions& group,
                                   const GroupOptions* given) {
  auto options = given != nullptr ? given->copy() : c10::make_intrusive<GroupOptions>();
  // PyTorch passes seconds as a float, which timedelta.max overflows when counted in nanoseconds.
  options->timeout = std::chrono::milliseconds(std::llround(group.timeout.count() * 1000.0));
  options->group_name = group.group_id;
  options->global_ranks_in_group.assign(group.global_ranks_in_group.begin(),
                                        group.global_ranks_in_group.end());
  if (!group.store) {
    throw py::value_error("The group has no store. Pass one to init_process_group.");
  }
  return c10::make_intrusive<Backend>(group.store, group.group_rank, group.group_size,
                                      std::move(options));
}

void bind(py::module_& module) {
  // Registers the base classes.
  py::module_::import("torch.distributed");
  let_lazy_views_through();
  bind_futures(module);

  py::class_<GroupOptions, c10d::Backend::Options, OptionsPtr>(
      module, "Options",
      "Settings of one process group, passed as `pg_options`. One that is None comes from "
      "UCC_RS_ENGINE or UCC_RS_DETERMINISTIC.")
      .def(py::init(&make_options), py::kw_only(), py::arg("engine") = py::none(),
           py::arg("deterministic").noconvert() = py::none())
      .def_property(
          "engine", [](const GroupOptions& options) { return options.engine; }, &set_engine)
      .def_readwrite("deterministic", &GroupOptions::deterministic)
      .def("__copy__", &GroupOptions::copy)
      .def("__deepcopy__",
           [](const GroupOptions& options, const py::object& /*memo*/) { return options.copy(); })
      .def("__repr__", [](const GroupOptions& options) {
        return py::str("ucc_rs.Options(engine={!r}, deterministic={!r})")
            .format(options.engine, options.deterministic);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", &Backend::options)
      .def("describe", &Backend::describe, py::call_guard<py::gil_scoped_release>())
      .def("_set_default_timeout", &Backend::setTimeout, py::arg("timeout"))
      // Ranks outside a new group have no part in forming it.
      .def("perform_nocolor_split", [](const Backend& /*self*/, const py::object& /*device*/) {});

  module.def("create", &create, py::arg("opts"), py::arg("options"));
  module.def(
      "shared_like",
      [](const at::Tensor& like) {
        return shared_empty(like.sizes(), like.scalar_type(), Lifetime::kLasting);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def("finalize", &Backend::finalize);
}

}  // namespace
}  // namespace ucc_rs

PYBIND11_MODULE(_shim, module) {
  ucc_rs::bind(module);
}
