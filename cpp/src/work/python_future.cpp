// A C++ future does not say when a callback is attached, and a finished one runs it at once. So
// get_future() gives Python a subclass, whose `then` and `add_done_callback` tell the engine.
#include "work/python_future.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include "base/interpreter.h"
#include "work/finished_work.h"
#include "work/future_callback.h"
#include "work/work.h"

namespace ucc_rs {
namespace {

namespace py = pybind11;
using TorchFuture = torch::jit::PythonFutureWrapper;

// pybind11 would downcast `shared_from_this()` by a dynamic_cast, which PyTorch's class does not
// allow. The second base makes that ambiguous, so pybind11 takes the holder that it is given.
class Future final : public TorchFuture, public std::enable_shared_from_this<Future> {
 public:
  // `root` is null if the future follows a send or a receive. Waiting drives `call`, if any.
  static std::shared_ptr<Future> make(FuturePtr future, RootPtr root, std::weak_ptr<Call> call) {
    TorchFuture* base = new Future(std::move(future), std::move(root), std::move(call));
    const auto destroy = [](TorchFuture* self) { delete static_cast<Future*>(self); };
    return std::static_pointer_cast<Future>(std::shared_ptr<TorchFuture>(base, destroy));
  }

  std::shared_ptr<Future> then(py::function callback) {
    FuturePtr child = fut->createInstance(c10::PyObjectType::get());
    attach(std::move(callback), [child](TorchFuture& done, py::function run) {
      const FuturePtr result = done.then(std::move(run))->fut;
      const WithoutGil released;
      const UnseenScope unseen;
      // In a callback, the current streams follow the result's.
      result->addCallback([&](c10::ivalue::Future& /*result*/) {
        if (result->hasError()) {
          child->setError(result->exception_ptr());
        } else {
          child->markCompleted(result->value(), result->storages());
        }
      });
    });
    return Future::make(std::move(child), root_, call_);
  }

  void add_done_callback(py::function callback) {
    attach(std::move(callback),
           [](TorchFuture& done, py::function run) { done.add_done_callback(std::move(run)); });
  }

  py::object wait() {
    if (const auto call = call_.lock(); call && !fut->completed() && is_program(current_caller())) {
      call->wait(std::nullopt);
    }
    if (!fut->completed()) {
      const WithoutGil released;
      const WaitScope scope(root_.get());
      fut->wait();
    }
    return TorchFuture::wait();
  }

 private:
  Future(FuturePtr future, RootPtr root, std::weak_ptr<Call> call)
      : TorchFuture(std::move(future)), root_(std::move(root)), call_(std::move(call)) {}

  // When the callback's turn has come, `delegate` gives it to PyTorch's own method on the finished
  // future. That runs it inline, with PyTorch's usual handling of streams and errors.
  void attach(py::function callback, std::function<void(TorchFuture&, py::function)> delegate) {
    auto guard = std::make_shared<torch::jit::PythonFunctionGuard>(std::move(callback));
    auto self = std::static_pointer_cast<Future>(TorchFuture::shared_from_this());
    auto body = [self, guard, delegate] {
      const py::gil_scoped_acquire gil;
      // PyTorch would pass the future as its base class.
      delegate(*self, py::cpp_function([&](py::handle /*done*/) { return guard->func_(self); }));
    };
    if (!root_) {
      fut->addCallback(
          [body](c10::ivalue::Future& /*done*/) {
            const CallerScope scope({.callback = 0, .follows_message = true, .is_foreign = false});
            body();
          },
          /*uses_future=*/false);
      return;
    }
    const auto ordered =
        std::make_shared<FutureCallback>(*root_, /*is_seen=*/true, std::move(body));
    if (fut->completed()) {
      ordered->run();
    } else {
      fut->addCallback([ordered](c10::ivalue::Future& /*done*/) { ordered->run_in_turn(); },
                       /*uses_future=*/false);
    }
  }

  const RootPtr root_;
  const std::weak_ptr<Call> call_;
};

// On a device, a wait also orders a stream, which the future does in its own way.
std::weak_ptr<Call> call_to_drive(const Work& work) {
  return work.call()->plan().stream_sync() == nullptr ? work.call() : nullptr;
}

std::weak_ptr<Call> call_to_drive(const c10d::Work& /*work*/) {
  return {};
}

template <typename OurWork>
void bind_work(py::module_& module, const char* name) {
  py::class_<OurWork, c10d::Work, c10::intrusive_ptr<OurWork>>(module, name)
      .def("get_future", [](OurWork& work) {
        FuturePtr future = work.getFuture();
        return Future::make(std::move(future), work.future_root(), call_to_drive(work));
      });
}

}  // namespace

void bind_futures(py::module_& module) {
  py::class_<Future, TorchFuture, std::shared_ptr<Future>>(module, "Future")
      .def("then", &Future::then)
      .def("add_done_callback", &Future::add_done_callback)
      .def("wait", &Future::wait);
  bind_work<Work>(module, "Work");
  bind_work<FinishedWork>(module, "FinishedWork");
  bind_work<RegionWork>(module, "RegionWork");
  module.def("as_foreign", [](const py::function& callback) {
    note_foreign_callback();
    return py::cpp_function([callback](py::handle future) {
      const UnseenScope seen(/*runs_unseen=*/false);
      const auto scope = CallerScope::foreign();
      return callback(future);
    });
  });
}

}  // namespace ucc_rs
