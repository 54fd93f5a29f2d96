// The Python module `_shim`.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/direct_calls.h"
#include "backend/gloo_stand_in.h"
#include "backend/lazy_views.h"
#include "bridge/python_jobs.h"
#include "tensors/shared_tensors.h"
#include "work/python_future.h"

namespace ucc_rs {
namespace {

namespace py = pybind11;
using std::chrono::milliseconds;
// Python's timedelta.max overflows an integer count of microseconds.
using Seconds = std::chrono::duration<double>;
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

// `make` is called as make(store, rank, size, timeout, reason).
GlooFallback gloo_fallback(py::object make) {
  // The last owner may be a thread that has released the GIL, or may outlive the interpreter.
  const std::shared_ptr<PyObject> held(make.release().ptr(), [](PyObject* object) {
    if (Py_IsInitialized()) {
      const py::gil_scoped_acquire gil;
      Py_DECREF(object);
    }
  });
  return [held](const Membership& member, milliseconds timeout, const std::string& reason) {
    const py::gil_scoped_acquire gil;
    return py::handle(held.get())(member.store, member.rank, member.size, timeout, reason)
        .cast<c10::intrusive_ptr<c10d::Backend>>();
  };
}

c10::intrusive_ptr<c10d::Backend> create(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                         Seconds timeout, const GroupOptions* given,
                                         std::string name, std::string description,
                                         std::vector<uint64_t> global_ranks, bool is_standalone,
                                         bool enable_reconfigure, py::object make_gloo) {
  auto options = c10::make_intrusive<GroupOptions>(make_gloo.is_none() ? kBackendName : "gloo");
  if (given != nullptr) {
    options->engine = given->engine;
    options->deterministic = given->deterministic;
    options->group_desc = given->group_desc;
  }
  options->timeout = milliseconds(std::llround(timeout.count() * 1000.0));
  options->group_name = name.empty() ? kStandaloneName : std::move(name);
  options->coming_desc = std::move(description);
  options->global_ranks_in_group = std::move(global_ranks);
  options->is_standalone = is_standalone;
  if (!make_gloo.is_none()) {
    options->gloo_fallback = gloo_fallback(std::move(make_gloo));
  }
  return make_backend({std::move(store), rank, size}, std::move(options), enable_reconfigure);
}

c10::intrusive_ptr<Backend> create_standalone(c10::intrusive_ptr<c10d::Store> store, int rank,
                                              int size, Seconds timeout, const GroupOptions* given,
                                              bool enable_reconfigure) {
  // The folder of a UCX wheel is known only to Python.
  py::module_::import("ucc_rs._ucx_wheel").attr("register_ucx_wheel")();
  return c10::static_intrusive_pointer_cast<Backend>(
      create(std::move(store), rank, size, timeout, given,
             given != nullptr ? given->group_name : "", "", {},
             /*is_standalone=*/true, enable_reconfigure, py::none()));
}

void on_hang(py::object read_stacks, py::object dump) {
  bridge::set_python_jobs(*new PythonJobs{.read_stacks =
                                              [function = read_stacks.release()] {
                                                const py::gil_scoped_acquire gil;
                                                return function().cast<std::string>();
                                              },
                                          .dump_flight_recorder =
                                              [function = dump.release()] {
                                                const py::gil_scoped_acquire gil;
                                                function();
                                              }});
}

// The first entry is the version of the format.
py::tuple pickle(const GroupOptions& options) {
  return py::make_tuple(1, options.engine, options.deterministic, options.timeout.count(),
                        options.group_name, options.group_desc, options.global_ranks_in_group);
}

OptionsPtr unpickle(const py::tuple& state) {
  if (state[0].cast<int>() != 1) {
    throw py::value_error("These options were pickled by a newer ucc_rs. Upgrade this one.");
  }
  auto options = make_options(state[1].cast<std::optional<std::string>>(),
                              state[2].cast<std::optional<bool>>());
  options->timeout = milliseconds(state[3].cast<int64_t>());
  options->group_name = state[4].cast<std::string>();
  options->group_desc = state[5].cast<std::string>();
  options->global_ranks_in_group = state[6].cast<std::vector<uint64_t>>();
  return options;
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
      .def(py::pickle(&pickle, &unpickle))
      // With protocols 0 and 1, Python's default would abort the process inside pybind11.
      .def("__reduce__",
           [](const GroupOptions& options) {
             return py::make_tuple(py::module_::import("copyreg").attr("__newobj__"),
                                   py::make_tuple(py::type::of<GroupOptions>()), pickle(options));
           })
      .def("__copy__", &GroupOptions::copy)
      .def("__deepcopy__",
           [](const GroupOptions& options, const py::object& /*memo*/) { return options.copy(); })
      .def("__repr__", [](const GroupOptions& options) {
        return py::str("ucc_rs.Options(engine={!r}, deterministic={!r})")
            .format(options.engine, options.deterministic);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(
      module, "Backend",
      "A backend that needs no world group. Making it waits for all `size` ranks, which meet in "
      "`store`.")
      .def(py::init(&create_standalone), py::arg("store"), py::arg("rank"), py::arg("size"),
           py::arg("timeout") = kBackendDefaultTimeout, py::kw_only(),
           py::arg("options") = py::none(), py::arg("enable_reconfigure") = false)
      .def_property_readonly("options", &Backend::options)
      .def("describe", &Backend::describe, py::call_guard<py::gil_scoped_release>())
      .def("_set_default_timeout", &Backend::setTimeout, py::arg("timeout"))
      // Ranks outside a new group have no part in forming it.
      .def("perform_nocolor_split", [](const Backend& /*self*/, const py::object& /*device*/) {});

  py::class_<GlooStandIn, Backend, c10::intrusive_ptr<GlooStandIn>>(module, "GlooStandIn");
  bind_direct_calls(module);
  // Pickles name a class by its module, and this one is found only through the package.
  for (const char* name : {"Backend", "Options"}) {
    module.attr(name).attr("__module__") = "ucc_rs";
  }

  module.def("create", &create, py::arg("store"), py::arg("rank"), py::arg("size"),
             py::arg("timeout"), py::kw_only(), py::arg("options"), py::arg("name"),
             py::arg("description"), py::arg("global_ranks"), py::arg("is_standalone"),
             py::arg("enable_reconfigure"), py::arg("make_gloo"));
  module.def(
      "shared_like",
      [](const at::Tensor& like) {
        return shared_empty(like.sizes(), like.scalar_type(), Lifetime::kLasting);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def("on_hang", &on_hang);
  module.def("finalize", &Backend::finalize);
}

}  // namespace
}  // namespace ucc_rs

PYBIND11_MODULE(_shim, module) {
  ucc_rs::bind(module);
}
