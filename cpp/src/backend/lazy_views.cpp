#include "backend/lazy_views.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/options.h"

namespace ucc_rs {
namespace {

bool runs_on_our_backend(c10::ArrayRef<c10::IValue> arguments, c10::DispatchKeySet keys) {
  const auto& group_type = c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>();
  for (const c10::IValue& argument : arguments) {
    if (argument.isObject() && argument.toObjectRef().type() == group_type) {
      const auto group = argument.toCustomClass<c10d::ProcessGroup>();
      const c10::DeviceType type =
          c10::dispatchKeyToDeviceType(c10::toRuntimePerBackendFunctionalityKey(
              c10::DispatchKey::Dense, keys.highestBackendKey()));
      return std::ranges::any_of(group->getDeviceTypes(), [&](c10::Device device) {
        return device.type() == type && group->getBackend(type)->getBackendName() == kBackendName;
      });
    }
  }
  return false;
}

class LazyViewKernel final : public c10::OperatorKernel {
 public:
  LazyViewKernel(const c10::OperatorHandle& op, c10::DispatchKey key)
      : key_(key), copying_kernel_(op.getComputedKernelForDispatchKey(key)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    if (runs_on_our_backend(torch::jit::last(*stack, op.schema().arguments().size()), keys)) {
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key_), stack);
    } else {
      copying_kernel_.callBoxed(op, keys, stack);
    }
  }

 private:
  const c10::DispatchKey key_;
  const c10::SafeKernelFunction copying_kernel_;
};

}  // namespace

void let_lazy_views_through() {
  // Never destroyed: that would take the kernels away again.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "c10d", std::nullopt, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
      if (op && !op->hasKernelForDispatchKey(key)) {
        auto kernel = std::make_unique<LazyViewKernel>(*op, key);
        library->impl(
            c10::toString(name).c_str(),
            torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
      }
    }
  }
}

}  // namespace ucc_rs
