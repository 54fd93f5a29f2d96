// What is special to each collective: which tensors it reads and writes, and how they must fit.
#include "backend/backend.h"
#include "tensors/arguments.h"

namespace ucc_rs {
namespace {

using bridge::Kind;

void plan_all_gather_into(DensePlan& plan, const at::Tensor& output, Argument output_name,
                          const at::Tensor& input, Argument input_name, int size) {
  plan.begin(Kind::AllGather);
  plan.read(input, input_name);
  plan.write(output, output_name).split();
  require_part_per_rank(output, output_name, input, input_name, size);
}

void plan_reduce_scatter_from(DensePlan& plan, const at::Tensor& output, Argument output_name,
                              const at::Tensor& input, Argument input_name, int size) {
  plan.begin(Kind::ReduceScatter);
  plan.read(input, input_name).split();
  plan.write(output, output_name);
  require_part_per_rank(input, input_name, output, output_name, size);
}

// The list of a gather or a scatter: a tensor like `part` for each rank on the root, else nothing.
const Backend::Tensors& root_list(const Backend::TensorLists& lists, const char* name,
                                  const at::Tensor& part, bool is_root, int size) {
  static const Backend::Tensors none;
  if (!is_root) {
    UCC_RS_REQUIRE(lists.empty() || only(lists, name).empty(), Argument(name),
                   " was given on a rank that is not the root. Pass None there.");
    return none;
  }
  const auto& list = one_per_rank(lists.empty() ? none : only(lists, name), size, name);
  for (int rank = 0; rank < size; ++rank) {
    require_same_numel(list[rank], {name, rank}, part, "tensor");
  }
  return list;
}

// Splits `tensor` into `sizes` of its first dimension. Returns the elements of the part of `rank`.
int64_t split_rows(Side& side, const at::Tensor& tensor, Access access,
                   const std::vector<int64_t>& sizes, int rank, int size) {
  side.split(sizes);
  const int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  try {
    return bridge::count_splits(
        {access == Access::kWrite, rows, tensor.numel(), side.counts.data(), sizes.size()}, rank,
        size);
  } catch (const rust::Error& error) {
    throw Refusal(error.what());
  }
}

}  // namespace

WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  return run_dense({"barrier", OpType::BARRIER}, opts, [&](DensePlan& plan) {
    plan.begin(Kind::Barrier);
    plan.wait_for(named_device(opts).value_or(streams_.last_device().value_or(at::kCPU)));
  });
}

// The engine's timeout always lists every missing rank.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  PostOptions options(opts);
  options.blocking = true;
  run_dense({"monitored_barrier", OpType::BARRIER}, options, [](DensePlan& plan) {
    plan.begin(Kind::Barrier);
  })->wait();
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  const at::Tensor none;
  const auto call = PlainCall::broadcast(tensors.size() == 1 ? tensors[0] : none, opts.rootRank);
  if (WorkPtr work = run_plain(call, opts)) {
    return work;
  }
  return run_dense(call.operation, opts, [&](DensePlan& plan) {
    const bool is_root = opts.rootRank == rank_;
    plan.begin(Kind::Broadcast, checked_rank(opts.rootRank, size_, "src"));
    plan.update(only(tensors, "tensor"), "tensor", /*reads=*/is_root, /*writes=*/!is_root);
  });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (tensors.size() == 1 && tensors.front().is_sparse()) {
    return allreduce_sparse(tensors, opts);
  }
  const at::Tensor none;
  const auto call =
      PlainCall::all_reduce(tensors.size() == 1 ? tensors[0] : none, opts.reduceOp.op_);
  if (WorkPtr work = run_plain(call, opts)) {
    return work;
  }
  return run_dense(call.operation, opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    plan.begin(Kind::AllReduce);
    plan.update(only(tensors, "tensor"), "tensor");
  });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  constexpr Operation operation{"all_reduce_coalesced", OpType::ALLREDUCE_COALESCED};
  return run_dense(operation, opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    for (int64_t index = 0; index < std::ssize(tensors); ++index) {
      plan.begin(Kind::AllReduce);
      plan.update(tensors[index], {"tensors", index});
    }
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return run_dense({"reduce", OpType::REDUCE}, opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    plan.begin(Kind::Reduce, checked_rank(opts.rootRank, size_, "dst"));
    plan.update(only(tensors, "tensor"), "tensor", /*reads=*/true,
                /*writes=*/opts.rootRank == rank_);
  });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  return run_dense({"all_gather", OpType::ALLGATHER}, opts, [&](DensePlan& plan) {
    const at::Tensor& input = only(inputs, "tensor");
    const Tensors& list = one_per_rank(only(outputs, "tensor_list"), size_, "tensor_list");
    plan.begin(Kind::AllGather);
    plan.read(input, "tensor");
    plan.write_each(list, "tensor_list");
    require_same_numel(list[rank_], {"tensor_list", rank_}, input, "tensor");
  });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& opts) {
  const auto call = PlainCall::all_gather(output, input);
  if (WorkPtr work = replaces_gloo() ? WorkPtr() : run_plain(call, opts)) {
    return work;
  }
  return run_dense(call.operation, opts, [&](DensePlan& plan) {
    plan_all_gather_into(plan, output, "output_tensor", input, "input_tensor", size_);
    // Gloo's future has a tensor for each rank.
    if (replaces_gloo() && output.dim() > 0) {
      plan.chunk_value(size_);
    }
  });
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  constexpr Operation operation{"all_gather_coalesced", OpType::ALLGATHER_COALESCED};
  return run_dense(operation, opts, [&](DensePlan& plan) {
    for (const Tensors& list : one_per_rank(outputs, size_, "output_tensor_lists")) {
      require_same_length(list.size(), "output_tensor_lists[rank]", inputs.size(),
                          "input_tensor_list");
    }
    for (int64_t index = 0; index < std::ssize(inputs); ++index) {
      const Argument input_name("input_tensor_list", index);
      const Argument output_name("output_tensor_lists[rank]", index);
      plan.begin(Kind::AllGather);
      plan.read(inputs[index], input_name);
      for (const Tensors& list : outputs) {
        plan.write(list[index], output_name);
      }
      require_same_numel(outputs[rank_][index], output_name, inputs[index], input_name);
    }
  });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  constexpr Operation operation{"all_gather_into_tensor_coalesced", OpType::COALESCED};
  return run_dense(operation, opts, [&](DensePlan& plan) {
    require_same_length(outputs.size(), "outputs", inputs.size(), "inputs");
    for (int64_t index = 0; index < std::ssize(inputs); ++index) {
      plan_all_gather_into(plan, outputs[index], {"outputs", index}, inputs[index],
                           {"inputs", index}, size_);
    }
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return run_dense({"gather", OpType::GATHER}, opts, [&](DensePlan& plan) {
    const at::Tensor& input = only(inputs, "tensor");
    plan.begin(Kind::Gather, checked_rank(opts.rootRank, size_, "dst"));
    plan.read(input, "tensor");
    plan.write_each(root_list(outputs, "gather_list", input, opts.rootRank == rank_, size_),
                    "gather_list");
  });
}

WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  return run_dense({"gather_single", OpType::GATHER}, opts, [&](DensePlan& plan) {
    plan.begin(Kind::Gather, checked_rank(opts.rootRank, size_, "dst"));
    plan.read(input, "tensor");
    if (opts.rootRank == rank_) {
      plan.write(output, "gather_tensor").split();
      require_part_per_rank(output, "gather_tensor", input, "tensor", size_);
    }
  });
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return run_dense({"scatter", OpType::SCATTER}, opts, [&](DensePlan& plan) {
    const at::Tensor& output = only(outputs, "tensor");
    plan.begin(Kind::Scatter, checked_rank(opts.rootRank, size_, "src"));
    plan.read_each(root_list(inputs, "scatter_list", output, opts.rootRank == rank_, size_),
                   "scatter_list");
    plan.write(output, "tensor");
  });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  return run_dense({"reduce_scatter", OpType::REDUCE_SCATTER}, opts, [&](DensePlan& plan) {
    const at::Tensor& output = only(outputs, "output");
    const Tensors& list = one_per_rank(only(inputs, "input_list"), size_, "input_list");
    plan.reduce_with(opts.reduceOp);
    plan.begin(Kind::ReduceScatter);
    plan.read_each(list, "input_list");
    plan.write(output, "output");
    require_same_numel(list[rank_], {"input_list", rank_}, output, "output");
  });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& opts) {
  const auto call = PlainCall::reduce_scatter(output, input, opts.reduceOp.op_);
  if (WorkPtr work = run_plain(call, opts)) {
    return work;
  }
  return run_dense(call.operation, opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    plan_reduce_scatter_from(plan, output, "output", input, "input", size_);
  });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  constexpr Operation operation{"reduce_scatter_tensor_coalesced", OpType::COALESCED};
  return run_dense(operation, opts, [&](DensePlan& plan) {
    require_same_length(outputs.size(), "outputs", inputs.size(), "inputs");
    plan.reduce_with(opts.reduceOp);
    for (int64_t index = 0; index < std::ssize(inputs); ++index) {
      plan_reduce_scatter_from(plan, outputs[index], {"outputs", index}, inputs[index],
                               {"inputs", index}, size_);
    }
  });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& output_splits,
                               std::vector<int64_t>& input_splits,
                               const c10d::AllToAllOptions& opts) {
  const auto call = PlainCall::all_to_all(output, input);
  const bool is_even = output_splits.empty() && input_splits.empty();
  if (WorkPtr work = is_even ? run_plain(call, opts) : WorkPtr()) {
    return work;
  }
  return run_dense(call.operation, opts, [&](DensePlan& plan) {
    plan.begin(Kind::AllToAll);
    Side& from = plan.read(input, "input");
    Side& to = plan.write(output, "output");
    const int64_t sent = split_rows(from, input, Access::kRead, input_splits, rank_, size_);
    const int64_t received = split_rows(to, output, Access::kWrite, output_splits, rank_, size_);
    UCC_RS_REQUIRE(sent == received, "`input` has ", sent, " elements for this rank itself, but ",
                   "`output` has room for ", received,
                   ". Check their shapes, `input_split_sizes` and `output_split_sizes`.");
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return run_dense({"all_to_all", OpType::ALLTOALL}, opts, [&](DensePlan& plan) {
    plan.begin(Kind::AllToAll);
    plan.read_each(one_per_rank(inputs, size_, "input_tensor_list"), "input_tensor_list");
    plan.write_each(one_per_rank(outputs, size_, "output_tensor_list"), "output_tensor_list");
    require_same_numel(outputs[rank_], {"output_tensor_list", rank_}, inputs[rank_],
                       {"input_tensor_list", rank_});
  });
}

}  // namespace ucc_rs
