// A c10d::Backend whose all_reduce does nothing: what is left is PyTorch's own cost of a call.
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace {

class FinishedWork final : public c10d::Work {
 public:
  bool isCompleted() override { return true; }
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

class IdleBackend final : public c10d::Backend {
 public:
  IdleBackend(int rank, int size, bool returns_work)
      : c10d::Backend(rank, size), returns_work_(returns_work) {}

  const std::string getBackendName() const override { return "idle"; }

  // PyTorch lets a blocking call return no handle, which saves wrapping one for Python.
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& /*tensors*/,
                                           const c10d::AllreduceOptions& options) override {
    if (returns_work_ || options.asyncOp) {
      return c10::make_intrusive<FinishedWork>();
    }
    return {};
  }

 private:
  const bool returns_work_;
};

}  // namespace

PYBIND11_MODULE(idle_backend, module) {
  pybind11::class_<IdleBackend, c10d::Backend, c10::intrusive_ptr<IdleBackend>>(module, "Backend")
      .def(pybind11::init<int, int, bool>());
}
