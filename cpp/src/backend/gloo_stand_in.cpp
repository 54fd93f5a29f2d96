#include "backend/gloo_stand_in.h"

#include <ATen/ATen.h>

#include "base/dtype.h"
#include "base/interpreter.h"
#include "tensors/arguments.h"

namespace ucc_rs {
namespace {

void require_alike(const Backend::Tensors& tensors, const char* name, const at::Tensor& first) {
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    const at::Tensor& tensor = tensors[index];
    UCC_RS_REQUIRE(tensor.is_cpu(), Argument(name, index), " is on ", tensor.device(),
                   ", but a rank can pass several tensors only on the CPU. Make a call for each.");
    UCC_RS_REQUIRE(tensor.dtype() == first.dtype() && tensor.sizes() == first.sizes() &&
                       tensor.layout() == first.layout(),
                   Argument(name, index), " is unlike the call's first tensor. Give all of them ",
                   "one dtype, shape and layout.");
  }
}

// As on Gloo, AVG adds a rank's tensors, and then divides by the number of ranks.
at::Tensor combine(const at::Tensor& left, const at::Tensor& right, const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::PRODUCT: return left * right;
    case c10d::ReduceOp::MIN: return at::minimum(left, right);
    case c10d::ReduceOp::MAX: return at::maximum(left, right);
    case c10d::ReduceOp::BAND: return left & right;
    case c10d::ReduceOp::BOR: return left | right;
    case c10d::ReduceOp::BXOR: return left ^ right;
    default: return left + right;
  }
}

// A new tensor. Narrow floats are combined in float32, and rounded once before they leave the rank.
at::Tensor combine_all(const Backend::Tensors& tensors, const c10d::ReduceOp& op) {
  require_alike(tensors, "tensors", tensors.front());
  const at::ScalarType type = accumulation_type(tensors.front().scalar_type());
  at::Tensor result = tensors.front().detach().to(type);
  for (size_t index = 1; index < tensors.size(); ++index) {
    result = combine(result, tensors[index].detach().to(type), op);
  }
  return result.to(tensors.front().scalar_type());
}

void copy_to_each(DensePlan& plan, const at::Tensor& from, const Backend::Tensors& tensors) {
  for (int64_t index = 0; index < std::ssize(tensors); ++index) {
    plan.copy_at_end(from, tensors[index], {"tensors", index});
  }
}

// Gloo copies the input of a reduce_scatter as it is posted, so the program may reuse it at once.
Backend::Tensors as_posted(Backend::Tensors inputs, const c10d::ReduceScatterOptions& opts) {
  for (at::Tensor& input : inputs) {
    if (opts.asyncOp && input.defined() && input.layout() == at::kStrided) {
      input = input.detach().clone(at::MemoryFormat::Contiguous);
    }
  }
  return inputs;
}

}  // namespace

// As on Gloo, a backend that is dropped finishes its calls. Either may need the GIL for that.
GlooStandIn::~GlooStandIn() {
  try {
    const TeamPtr team = team_if_formed();
    if (gloo_) {
      const WithoutGil released;
      gloo_.reset();
    } else if (team && !team->drain(/*limit_ms=*/0, current_caller())) {
      const WithoutGil released;
      drain(*team);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ucc_rs: waiting for a dropped group ended early: %s\n", error.what());
  }
}

c10::intrusive_ptr<c10d::Backend> GlooStandIn::real_gloo() const {
  const std::lock_guard lock(gloo_mutex_);
  return gloo_;
}

WorkPtr GlooStandIn::barrier(const c10d::BarrierOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->barrier(opts);
  }
  // PyTorch names the accelerator, but Gloo's barrier does not wait for other groups' work there.
  c10d::BarrierOptions on_cpu = opts;
  on_cpu.device.reset();
  return Backend::barrier(on_cpu);
}

WorkPtr GlooStandIn::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->broadcast(tensors, opts);
  }
  if (tensors.size() == 1 && opts.rootTensor == 0) {
    return Backend::broadcast(tensors, opts);
  }
  return run_dense({"broadcast", OpType::BROADCAST}, opts, [&](DensePlan& plan) {
    UCC_RS_REQUIRE(opts.rootTensor >= 0 && opts.rootTensor < std::ssize(tensors),
                   "`rootTensor` is ", opts.rootTensor, ", but the call has ", tensors.size(),
                   " tensors. Pass the index of one.");
    require_alike(tensors, "tensors", tensors.front());
    const bool is_root = opts.rootRank == rank_;
    const at::Tensor data = tensors[opts.rootTensor].detach().clone(at::MemoryFormat::Contiguous);
    plan.begin(bridge::Kind::Broadcast, checked_rank(opts.rootRank, size_, "src"));
    plan.update(data, "tensors", /*reads=*/is_root, /*writes=*/!is_root);
    copy_to_each(plan, data, tensors);
  });
}

WorkPtr GlooStandIn::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->allreduce(tensors, opts);
  }
  if (tensors.size() < 2) {
    return Backend::allreduce(tensors, opts);
  }
  if (tensors.front().is_sparse()) {
    return allreduce_sparse(tensors, opts);
  }
  return run_dense({"all_reduce", OpType::ALLREDUCE}, opts, [&](DensePlan& plan) {
    const at::Tensor data = combine_all(tensors, opts.reduceOp).contiguous();
    plan.reduce_with(opts.reduceOp);
    plan.begin(bridge::Kind::AllReduce);
    plan.update(data, "tensors");
    copy_to_each(plan, data, tensors);
  });
}

WorkPtr GlooStandIn::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->allreduce(tensors, opts);
  }
  if (tensors.size() < 2) {
    return Backend::allreduce_sparse(tensors, opts);
  }
  return run_sparse(opts, tensors, [&] { return combine_all(tensors, c10d::ReduceOp::SUM); });
}

// With n inputs, each of the n lists of outputs gets all of rank 0's, then all of rank 1's, and so
// on.
WorkPtr GlooStandIn::allgather(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->allgather(outputs, inputs, opts);
  }
  if (inputs.size() < 2) {
    return Backend::allgather(outputs, inputs, opts);
  }
  return run_dense({"all_gather", OpType::ALLGATHER}, opts, [&](DensePlan& plan) {
    require_same_length(outputs.size(), "output_tensors", inputs.size(), "input_tensors");
    require_alike(inputs, "input_tensors", inputs.front());
    const at::NoGradGuard no_grad;
    const int64_t count = std::ssize(inputs) * size_;
    const at::Tensor all = at::empty({count, inputs.front().numel()}, inputs.front().options());
    plan.begin(bridge::Kind::AllGather);
    plan.read(at::stack(inputs), "input_tensors");
    plan.write(all, "output_tensors").split();
    for (const Tensors& list : outputs) {
      UCC_RS_REQUIRE(std::ssize(list) == count, "a list of `output_tensors` has length ",
                     list.size(), ". Give each ", count, ": one for every input of every rank.");
      require_alike(list, "output_tensors[i]", inputs.front());
      for (int64_t index = 0; index < count; ++index) {
        plan.copy_at_end(all[index], list[index], {"output_tensors[i]", index});
      }
    }
  });
}

WorkPtr GlooStandIn::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                    const c10d::ReduceScatterOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->reduce_scatter(outputs, inputs, opts);
  }
  TensorLists posted;
  for (const Tensors& list : inputs) {
    posted.push_back(as_posted(list, opts));
  }
  return Backend::reduce_scatter(outputs, posted, opts);
}

WorkPtr GlooStandIn::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->_reduce_scatter_base(output, input, opts);
  }
  return Backend::_reduce_scatter_base(output, as_posted({input}, opts).front(), opts);
}

WorkPtr GlooStandIn::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& opts) {
  if (const auto gloo = real_gloo()) {
    return gloo->reduce_scatter_tensor_coalesced(outputs, inputs, opts);
  }
  Tensors posted = as_posted(inputs, opts);
  return Backend::reduce_scatter_tensor_coalesced(outputs, posted, opts);
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
std::string GlooStandIn::describe() {
  TORCH_CHECK_VALUE(!real_gloo(), "ucc_rs.describe: the group uses gloo, not ucc_rs, since it was ",
                    "reconfigured. A warning in the log says why.");
  return Backend::describe();
}

void GlooStandIn::setTimeout(std::chrono::milliseconds timeout) {
  Backend::setTimeout(timeout);
  if (const auto gloo = real_gloo()) {
    gloo->setTimeout(timeout);
  }
}

void GlooStandIn::regroup(const Membership& membership, std::chrono::milliseconds timeout) {
  c10::intrusive_ptr<c10d::Backend> gloo;
  try {
    Backend::regroup(membership, timeout);
  } catch (const NeedsGloo& reason) {
    gloo = options()->gloo_fallback(membership, timeout, reason.what());
    gloo->setTimeout(options()->timeout);
    replace_team(nullptr, membership);
  }
  const std::lock_guard lock(gloo_mutex_);
  gloo_.swap(gloo);
}
#endif

}  // namespace ucc_rs
