// The backend of a group that asked for Gloo.
#pragma once

#include "backend/backend.h"

namespace ucc_rs {

// It adds what Gloo's calls allow beyond ours. And since PyTorch cannot give a group
// another backend, it passes all calls to the real Gloo while reconfigure() has left it with ranks
// that need that.
class GlooStandIn final : public Backend {
 public:
  using Backend::Backend;
  ~GlooStandIn() override;

  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  // Gloo reports no error here, whatever has happened.
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  std::string describe() override;
  void setTimeout(std::chrono::milliseconds timeout) override;

#define UCC_RS_FORWARD(method, parameters, ...)                             \
  method parameters override {                                              \
    const auto gloo = real_gloo();                                          \
    return gloo ? gloo->method(__VA_ARGS__) : Backend::method(__VA_ARGS__); \
  }
  using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using Counts = std::vector<int64_t>;
  // clang-format off
  const std::string UCC_RS_FORWARD(getBackendName, () const)
  bool UCC_RS_FORWARD(isInitialized, ())
  uint64_t UCC_RS_FORWARD(getSequenceNumberForGroup, ())
  BackendPtr UCC_RS_FORWARD(split, (const StorePtr& store, const std::vector<int>& ranks, const c10::intrusive_ptr<Options>& opts), store, ranks, opts)
  void UCC_RS_FORWARD(abort, ())
  void UCC_RS_FORWARD(shutdown, ())
  void UCC_RS_FORWARD(monitoredBarrier, (const c10d::BarrierOptions& opts, bool all), opts, all)
  WorkPtr UCC_RS_FORWARD(allreduce_coalesced, (Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts), tensors, opts)
  WorkPtr UCC_RS_FORWARD(reduce, (Tensors& tensors, const c10d::ReduceOptions& opts), tensors, opts)
  WorkPtr UCC_RS_FORWARD(_allgather_base, (at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions& opts), out, in, opts)
  WorkPtr UCC_RS_FORWARD(allgather_coalesced, (TensorLists& out, Tensors& in, const c10d::AllgatherOptions& opts), out, in, opts)
  WorkPtr UCC_RS_FORWARD(allgather_into_tensor_coalesced, (Tensors& out, Tensors& in, const c10d::AllgatherOptions& opts), out, in, opts)
  WorkPtr UCC_RS_FORWARD(gather, (TensorLists& out, Tensors& in, const c10d::GatherOptions& opts), out, in, opts)
  WorkPtr UCC_RS_FORWARD(gather_single, (at::Tensor& out, at::Tensor& in, const c10d::GatherOptions& opts), out, in, opts)
  WorkPtr UCC_RS_FORWARD(scatter, (Tensors& out, TensorLists& in, const c10d::ScatterOptions& opts), out, in, opts)
  WorkPtr UCC_RS_FORWARD(alltoall_base, (at::Tensor& out, at::Tensor& in, Counts& outs, Counts& ins, const c10d::AllToAllOptions& opts), out, in, outs, ins, opts)
  WorkPtr UCC_RS_FORWARD(alltoall, (Tensors& out, Tensors& in, const c10d::AllToAllOptions& opts), out, in, opts)
  WorkPtr UCC_RS_FORWARD(send, (Tensors& tensors, int peer, int tag), tensors, peer, tag)
  WorkPtr UCC_RS_FORWARD(recv, (Tensors& tensors, int peer, int tag), tensors, peer, tag)
  WorkPtr UCC_RS_FORWARD(recvAnysource, (Tensors& tensors, int tag), tensors, tag)
#undef UCC_RS_FORWARD
  WorkPtr recv_blocking(Tensors& tensors, int peer, int tag) override {
    return real_gloo() ? recv(tensors, peer, tag) : Backend::recv_blocking(tensors, peer, tag);
  }

 protected:
  void regroup(const Membership& membership, std::chrono::milliseconds timeout) override;
  // clang-format on
#endif

 private:
  // Null while the group runs on ucc_rs.
  c10::intrusive_ptr<c10d::Backend> real_gloo() const;

  mutable std::mutex gloo_mutex_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace ucc_rs
