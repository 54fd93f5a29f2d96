#include "backend/direct_calls.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/backend.h"
#include "base/dtype.h"
#include "base/interpreter.h"

namespace ucc_rs {
namespace {

namespace py = pybind11;
using Splits = std::optional<std::vector<int64_t>>;

// Each method does the whole call, or does nothing and returns false. It takes only arguments that
// torch.distributed would pass on as they are, and leaves the others, and their errors, to that.
class DirectCalls {
 public:
  DirectCalls(c10::intrusive_ptr<Backend> backend, const std::vector<c10::Device>& devices)
      : backend_(std::move(backend)) {
    for (const c10::Device device : devices) {
      device_types_.push_back(device.type());
    }
    const py::dict members = py::type::of<c10d::ReduceOp>().attr("RedOpType").attr("__members__");
    for (const auto& [name, member] : members) {
      if (const auto op = member.cast<PlainCall::Op>(); plain_op(op)) {
        ops_.emplace_back(py::reinterpret_borrow<py::object>(member), op);
      }
    }
  }

  bool all_reduce(py::handle tensor, py::handle object) const {
    const auto op = read_op(object);
    return op && is_plain(tensor) && run(PlainCall::all_reduce(unpack(tensor), *op), [&] {
             c10d::AllreduceOptions opts;
             opts.reduceOp = *op;
             Backend::Tensors tensors{unpack(tensor)};
             return backend_->allreduce(tensors, blocking(opts));
           });
  }

  bool broadcast(py::handle tensor, int root) const {
    return is_plain(tensor) && run(PlainCall::broadcast(unpack(tensor), root), [&] {
             c10d::BroadcastOptions opts;
             opts.rootRank = root;
             Backend::Tensors tensors{unpack(tensor)};
             return backend_->broadcast(tensors, blocking(opts));
           });
  }

  bool all_gather(py::handle output, py::handle input) const {
    return are_plain(output, input) &&
           run(PlainCall::all_gather(unpack(output), unpack(input)), [&] {
             c10d::AllgatherOptions opts;
             at::Tensor to = unpack(output), from = unpack(input);
             return backend_->_allgather_base(to, from, blocking(opts));
           });
  }

  bool reduce_scatter(py::handle output, py::handle input, py::handle object) const {
    const auto op = read_op(object);
    return op && are_plain(output, input) &&
           run(PlainCall::reduce_scatter(unpack(output), unpack(input), *op), [&] {
             c10d::ReduceScatterOptions opts;
             opts.reduceOp = *op;
             at::Tensor to = unpack(output), from = unpack(input);
             return backend_->_reduce_scatter_base(to, from, blocking(opts));
           });
  }

  bool all_to_all(py::handle output, py::handle input, Splits output_splits,
                  Splits input_splits) const {
    if (!are_plain(output, input)) {
      return false;
    }
    const auto post = [&] {
      c10d::AllToAllOptions opts;
      at::Tensor to = unpack(output), from = unpack(input);
      auto to_splits = output_splits.value_or(std::vector<int64_t>());
      auto from_splits = input_splits.value_or(std::vector<int64_t>());
      return backend_->alltoall_base(to, from, to_splits, from_splits, blocking(opts));
    };
    const bool is_even = !output_splits && !input_splits;
    return is_even ? run(PlainCall::all_to_all(unpack(output), unpack(input)), post) : run(post);
  }

  bool barrier() const {
    c10d::BarrierOptions opts;
    opts.device = at::kCPU;
    return has_device(at::kCPU) && !has_modes() &&
           run([&] { return backend_->barrier(blocking(opts)); });
  }

  bool send(py::handle tensor, int peer, int tag) const {
    return peer != backend_->getRank() && is_plain(tensor) && run([&] {
             Backend::Tensors tensors{unpack(tensor)};
             return backend_->send(tensors, peer, tag);
           });
  }

  bool recv(py::handle tensor, int peer, int tag) const {
    return is_plain(tensor) && run([&] {
             Backend::Tensors tensors{unpack(tensor)};
             return backend_->recv_blocking(tensors, peer, tag);
           });
  }

 private:
  static const at::Tensor& unpack(py::handle tensor) { return THPVariable_Unpack(tensor.ptr()); }

  static bool has_modes() {
    return at::impl::torch_function_mode_enabled() ||
           c10::impl::TorchDispatchModeTLS::any_modes_set();
  }

  bool has_device(c10::DeviceType type) const {
    return std::ranges::find(device_types_, type) != device_types_.end();
  }

  bool is_plain(py::handle object) const {
    if (!THPVariable_CheckExact(object.ptr()) || has_modes()) {
      return false;
    }
    const at::Tensor& tensor = unpack(object);
    const at::ScalarType type = tensor.scalar_type();
    return has_device(tensor.device().type()) && !at::isTensorSubclassLike(tensor) &&
           !tensor.is_quantized() && !tensor.is_nested() && !tensor._is_zerotensor() &&
           !c10::isComplexType(type) && !c10::isFloat8Type(type) &&
           !(tensor.requires_grad() && c10::GradMode::is_enabled());
  }

  bool are_plain(py::handle output, py::handle input) const {
    return is_plain(output) && is_plain(input) && unpack(output).dtype() == unpack(input).dtype();
  }

  // pybind11 takes a microsecond to turn a member of the enum into a ReduceOp.
  std::optional<PlainCall::Op> read_op(py::handle object) const {
    const auto found =
        std::ranges::find_if(ops_, [&](auto& each) { return each.first.is(object); });
    return found == ops_.end() ? std::nullopt : std::optional(found->second);
  }

  template <typename Options>
  static const Options& blocking(Options& opts) {
    opts.asyncOp = false;
    return opts;
  }

  template <typename Post>
  static bool run(const Post& post) {
    // It outlives the release, since dropping its tensors may need the GIL.
    WorkPtr work;
    const WithoutGil released;
    work = post();
    return work->wait();
  }

  template <typename Post>
  bool run(const PlainCall& call, const Post& post) const {
    const std::optional<Ending> ending = backend_->try_plain(call, c10d::kUnsetTimeout);
    if (ending && ending->error) {
      std::rethrow_exception(ending->error);
    }
    return ending || run(post);
  }

  const c10::intrusive_ptr<Backend> backend_;
  std::vector<c10::DeviceType> device_types_;
  std::vector<std::pair<py::object, PlainCall::Op>> ops_;
};

}  // namespace

void bind_direct_calls(py::module_& module) {
  py::class_<DirectCalls> calls(module, "DirectCalls");
  calls.def(py::init<c10::intrusive_ptr<Backend>, const std::vector<c10::Device>&>())
      .def("all_reduce", &DirectCalls::all_reduce)
      .def("broadcast", &DirectCalls::broadcast)
      .def("all_gather", &DirectCalls::all_gather)
      .def("reduce_scatter", &DirectCalls::reduce_scatter)
      .def("all_to_all", &DirectCalls::all_to_all)
      .def("barrier", &DirectCalls::barrier)
      .def("send", &DirectCalls::send)
      .def("recv", &DirectCalls::recv);
  // For a rank, a tag or split sizes of another type.
  for (const char* name : {"broadcast", "all_to_all", "send", "recv"}) {
    calls.def(name, [](const DirectCalls& /*self*/, const py::args& /*others*/) { return false; });
  }
}

}  // namespace ucc_rs
