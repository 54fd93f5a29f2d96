// What is special to each collective: which tensors it reads and writes, and how they must fit.
#include "backend/backend.h"
#include "tensors/arguments.h"
#include "tensors/sparse_plan.h"

namespace ucc_rs {
namespace {

using bridge::Kind;

void plan_all_gather_into(DensePlan& plan, const at::Tensor& output, Argument output_name,
                          const at::Tensor& input, Argument input_name, int size) {
  plan.begin(Kind::AllGather);
  plan.read(input, input_name);
  plan.write(output, output_name).cut();
  require_part_per_rank(output, output_name, input, input_name, size);
}

void plan_reduce_scatter_from(DensePlan& plan, const at::Tensor& output, Argument output_name,
                              const at::Tensor& input, Argument input_name, int size) {
  plan.begin(Kind::ReduceScatter);
  plan.read(input, input_name).cut();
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

// The elements for each rank, from `splits` of the first dimension. No splits means equal parts.
std::vector<int64_t> split_counts(const at::Tensor& tensor, const char* name,
                                  const std::vector<int64_t>& splits, const char* splits_name,
                                  int size) {
  const int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  if (splits.empty()) {
    UCC_RS_REQUIRE(rows % size == 0, Argument(name), " has ", rows,
                   " rows, which do not divide among ", size, " ranks. Pad it, or pass ",
                   Argument(splits_name), ".");
    return {};
  }
  std::vector<int64_t> counts = one_per_rank(splits, size, splits_name);
  int64_t left = rows;
  for (int64_t& count : counts) {
    UCC_RS_REQUIRE(count >= 0, Argument(splits_name), " holds ", count,
                   ". Pass sizes that are not negative.");
    if (count > left) {
      left = -1;
      break;
    }
    left -= count;
    count *= rows == 0 ? 0 : tensor.numel() / rows;
  }
  UCC_RS_REQUIRE(left == 0, Argument(splits_name), " is ", at::IntArrayRef(splits),
                 ". It must add up to the ", rows, " rows of ", Argument(name), ".");
  return counts;
}

}  // namespace

WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  return run_dense(UCC_RS_OPERATION("barrier", BARRIER), opts, [&](DensePlan& plan) {
    plan.begin(Kind::Barrier);
    plan.wait_for(named_device(opts).value_or(queues_.last_device().value_or(at::kCPU)));
  });
}

// The engine's timeout always lists every missing rank.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  Posting posting(opts);
  posting.blocking = true;
  run_dense(UCC_RS_OPERATION("monitored_barrier", BARRIER), posting, [](DensePlan& plan) {
    plan.begin(Kind::Barrier);
  })->wait();
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return run_dense(UCC_RS_OPERATION("broadcast", BROADCAST), opts, [&](DensePlan& plan) {
    const bool is_root = opts.rootRank == rank_;
    plan.begin(Kind::Broadcast, checked_rank(opts.rootRank, size_, "src"));
    plan.update(only(tensors, "tensor"), "tensor", /*reads=*/is_root, /*writes=*/!is_root);
  });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (tensors.size() == 1 && tensors.front().is_sparse()) {
    return allreduce_sparse(tensors, opts);
  }
  return run_dense(UCC_RS_OPERATION("all_reduce", ALLREDUCE), opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    plan.begin(Kind::AllReduce);
    plan.update(only(tensors, "tensor"), "tensor");
  });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return run(UCC_RS_OPERATION("all_reduce", _ALLREDUCE_SPARSE), opts, [&] {
    return plan_sparse_all_reduce(only(tensors, "tensor"), opts.reduceOp, rank_, size_);
  });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  constexpr auto operation = UCC_RS_OPERATION("all_reduce_coalesced", ALLREDUCE_COALESCED);
  return run_dense(operation, opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    for (int64_t index = 0; index < std::ssize(tensors); ++index) {
      plan.begin(Kind::AllReduce);
      plan.update(tensors[index], {"tensors", index});
    }
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return run_dense(UCC_RS_OPERATION("reduce", REDUCE), opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    plan.begin(Kind::Reduce, checked_rank(opts.rootRank, size_, "dst"));
    plan.update(only(tensors, "tensor"), "tensor", /*reads=*/true,
                /*writes=*/opts.rootRank == rank_);
  });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  return run_dense(UCC_RS_OPERATION("all_gather", ALLGATHER), opts, [&](DensePlan& plan) {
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
  constexpr auto operation = UCC_RS_OPERATION("all_gather_into_tensor", _ALLGATHER_BASE);
  return run_dense(operation, opts, [&](DensePlan& plan) {
    plan_all_gather_into(plan, output, "output_tensor", input, "input_tensor", size_);
  });
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  constexpr auto operation = UCC_RS_OPERATION("all_gather_coalesced", ALLGATHER_COALESCED);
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
  constexpr auto operation = UCC_RS_OPERATION("all_gather_into_tensor_coalesced", COALESCED);
  return run_dense(operation, opts, [&](DensePlan& plan) {
    require_same_length(outputs.size(), "outputs", inputs.size(), "inputs");
    for (int64_t index = 0; index < std::ssize(inputs); ++index) {
      plan_all_gather_into(plan, outputs[index], {"outputs", index}, inputs[index],
                           {"inputs", index}, size_);
    }
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return run_dense(UCC_RS_OPERATION("gather", GATHER), opts, [&](DensePlan& plan) {
    const at::Tensor& input = only(inputs, "tensor");
    plan.begin(Kind::Gather, checked_rank(opts.rootRank, size_, "dst"));
    plan.read(input, "tensor");
    plan.write_each(root_list(outputs, "gather_list", input, opts.rootRank == rank_, size_),
                    "gather_list");
  });
}

WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  return run_dense(UCC_RS_OPERATION("gather_single", GATHER), opts, [&](DensePlan& plan) {
    plan.begin(Kind::Gather, checked_rank(opts.rootRank, size_, "dst"));
    plan.read(input, "tensor");
    if (opts.rootRank == rank_) {
      plan.write(output, "gather_tensor").cut();
      require_part_per_rank(output, "gather_tensor", input, "tensor", size_);
    }
  });
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return run_dense(UCC_RS_OPERATION("scatter", SCATTER), opts, [&](DensePlan& plan) {
    const at::Tensor& output = only(outputs, "tensor");
    plan.begin(Kind::Scatter, checked_rank(opts.rootRank, size_, "src"));
    plan.read_each(root_list(inputs, "scatter_list", output, opts.rootRank == rank_, size_),
                   "scatter_list");
    plan.write(output, "tensor");
  });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  return run_dense(UCC_RS_OPERATION("reduce_scatter", REDUCE_SCATTER), opts, [&](DensePlan& plan) {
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
  constexpr auto operation = UCC_RS_OPERATION("reduce_scatter_tensor", _REDUCE_SCATTER_BASE);
  return run_dense(operation, opts, [&](DensePlan& plan) {
    plan.reduce_with(opts.reduceOp);
    plan_reduce_scatter_from(plan, output, "output", input, "input", size_);
  });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  constexpr auto operation = UCC_RS_OPERATION("reduce_scatter_tensor_coalesced", COALESCED);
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
  constexpr auto operation = UCC_RS_OPERATION("all_to_all_single", ALLTOALL_BASE);
  return run_dense(operation, opts, [&](DensePlan& plan) {
    plan.begin(Kind::AllToAll);
    Side& from = plan.read(input, "input");
    Side& to = plan.write(output, "output");
    from.cut(split_counts(input, "input", input_splits, "input_split_sizes", size_));
    to.cut(split_counts(output, "output", output_splits, "output_split_sizes", size_));
    const int64_t sent = from.counts.empty() ? input.numel() / size_ : from.counts[rank_];
    const int64_t received = to.counts.empty() ? output.numel() / size_ : to.counts[rank_];
    UCC_RS_REQUIRE(sent == received, "`input` has ", sent, " elements for this rank itself, but ",
                   "`output` has room for ", received,
                   ". Check their shapes, `input_split_sizes` and `output_split_sizes`.");
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return run_dense(UCC_RS_OPERATION("all_to_all", ALLTOALL), opts, [&](DensePlan& plan) {
    plan.begin(Kind::AllToAll);
    plan.read_each(one_per_rank(inputs, size_, "input_tensor_list"), "input_tensor_list");
    plan.write_each(one_per_rank(outputs, size_, "output_tensor_list"), "output_tensor_list");
    require_same_numel(outputs[rank_], {"output_tensor_list", rank_}, inputs[rank_],
                       {"input_tensor_list", rank_});
  });
}

}  // namespace ucc_rs
