// The c10d::Backend of one process group.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/gloo_layout.h"
#include "backend/options.h"
#include "base/torch_versions.h"
#include "tensors/dense_plan.h"
#include "work/finished_work.h"
#include "work/work.h"

namespace ucc_rs {

using c10d::OpType;

// An operation as errors and the profiler name it. The string lives for ever.
struct Operation {
  const char* name;
  OpType type;
};

// A collective of one input and one output, which may not need a plan.
struct PlainCall {
  using Op = c10d::ReduceOp::RedOpType;

  static PlainCall all_reduce(const at::Tensor& tensor, Op op) {
    return {{"all_reduce", OpType::ALLREDUCE}, bridge::Kind::AllReduce, tensor, tensor, op};
  }
  static PlainCall broadcast(const at::Tensor& tensor, int64_t root) {
    constexpr Operation operation{"broadcast", OpType::BROADCAST};
    return {operation, bridge::Kind::Broadcast, tensor, tensor, Op::SUM, root};
  }
  static PlainCall all_gather(const at::Tensor& output, const at::Tensor& input) {
    constexpr Operation operation{"all_gather_into_tensor", OpType::_ALLGATHER_BASE};
    return {operation, bridge::Kind::AllGather, input, output};
  }
  static PlainCall reduce_scatter(const at::Tensor& output, const at::Tensor& input, Op op) {
    constexpr Operation operation{"reduce_scatter_tensor", OpType::_REDUCE_SCATTER_BASE};
    return {operation, bridge::Kind::ReduceScatter, input, output, op};
  }
  static PlainCall all_to_all(const at::Tensor& output, const at::Tensor& input) {
    return {{"all_to_all_single", OpType::ALLTOALL_BASE}, bridge::Kind::AllToAll, input, output};
  }

  Operation operation;
  bridge::Kind kind;
  const at::Tensor& input;
  const at::Tensor& output;
  Op op = Op::SUM;
  int64_t root = 0;
};

// Forming has failed on every rank in a way that the real Gloo may not.
struct NeedsGloo : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Forms a group, and so waits for every rank. The result keeps and changes `options`. If those have
// a fallback it is a GlooStandIn, or else the real Gloo. With `awaits_reconfigure` nothing forms.
c10::intrusive_ptr<c10d::Backend> make_backend(const Membership& membership,
                                               c10::intrusive_ptr<GroupOptions> options,
                                               bool awaits_reconfigure = false);

class Backend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  // life_cycle.cpp

  // For make_backend().
  Backend(const Membership& membership, c10::intrusive_ptr<GroupOptions> options,
          bool awaits_reconfigure);
  ~Backend() override;

  // Closes every backend and stops the pool, before the interpreter exits.
  static void finalize();

  void abort() override;
  void shutdown() override;

  // There are no abort hooks. PyTorch's would dump the Flight Recorder before each error, which
  // takes seconds, and a launcher ends the survivors before they have named the rank at fault.

  // child_groups.cpp

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& opts) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& opts, const int& rank,
                                          const int& size) override;

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  // reconfigure.cpp

  bool supportsReconfigure() const override { return true; }
  bool isInitialized() override { return team_if_formed() != nullptr; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  WorkPtr reconfigure(const c10d::ReconfigureOptions& opts) override;
#endif

  // backend.cpp

  const std::string getBackendName() const override { return kBackendName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  const c10::intrusive_ptr<GroupOptions>& options() const { return options_; }
  void setGroupUid(const std::string& uid) override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  c10d::ErrorType getError() override;
  // Every rank counts from zero, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void enableCollectivesTiming() override { is_timed_ = true; }
  bool collectivesTimingEnabled() const UCC_RS_OVERRIDE_IF_PRESENT { return is_timed_; }
  // The team's state as JSON.
  virtual std::string describe();

  // supportsCoalescing() stays false. If it were true and a call of batch_isend_irecv raised,
  // PyTorch would queue every later all_reduce and never run it.
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // True for any index, which does not tell the device's type. Only CPU tensors are shared memory.
  bool supportsTensorAlloc(c10::DeviceIndex /*index*/) override { return true; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  // collectives.cpp

  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& opts) UCC_RS_OVERRIDE_IF_PRESENT;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;

  // blocking.cpp

  // Runs a blocking call with no Work. It does nothing, and gives nothing, if that needs a plan.
  std::optional<Ending> try_plain(const PlainCall& call, std::chrono::milliseconds timeout);

  // sparse_all_reduce.cpp
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;

  // point_to_point.cpp

  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  // As recv(), for a caller that waits at once. It may spin for the message.
  virtual WorkPtr recv_blocking(Tensors& tensors, int source, int tag);

 protected:
  // What all of c10d's options for collectives have in common.
  struct PostOptions {
    template <typename Opts>
    PostOptions(const Opts& opts) : timeout(opts.timeout), blocking(!opts.asyncOp) {}

    std::chrono::milliseconds timeout;
    bool blocking;
  };

  // The path of every collective. `make_plan` checks the arguments and returns the plan.
  WorkPtr run(const Operation& operation, PostOptions options,
              c10::function_ref<std::unique_ptr<Plan>()> make_plan);
  WorkPtr run_dense(const Operation& operation, PostOptions options,
                    c10::function_ref<void(DensePlan&)> fill_plan);
  // Waits for the pending calls, each of which ends by its own timeout. Ctrl-C throws.
  static void drain(const bridge::Team& team);
  TeamPtr team_if_formed() const;
  // Reduces the tensor that `make_tensor` gives, and leaves the sum in each of `results`.
  WorkPtr run_sparse(const c10d::AllreduceOptions& opts, const Tensors& results,
                     c10::function_ref<at::Tensor()> make_tensor);

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  // Moves this backend to a new group, which takes at most `timeout`. Nothing changes if it fails.
  virtual void regroup(const Membership& membership, std::chrono::milliseconds timeout);
  // Takes `team`, which may be null, and closes the one before it.
  void replace_team(TeamPtr team, const Membership& membership);
#endif

 private:
  WorkPtr transfer(const Operation& operation, Tensors& tensors, std::optional<int> peer, int tag,
                   bool waits = false);

  // blocking.cpp
  // False while the profiler, timing or a coalescing region must see each call's Work from its
  // start.
  bool may_skip_queue() const;
  // These do nothing, and give nothing, if the call has to be planned or queued.
  std::optional<Ending> try_step(TeamPtr team, const char* name, const bridge::Step& step,
                                 std::chrono::milliseconds timeout);
  WorkPtr run_plain(const PlainCall& call, PostOptions options);

  // Returns the call's number.
  uint64_t count_call(std::atomic<uint64_t>& calls);
  OurWorkPtr make_work(const TeamPtr& team, const Operation& operation, uint64_t number,
                       std::unique_ptr<Plan> plan, bool blocking, int peer = -1);
  // Adds the work to the coalescing region, if one is open.
  void join_region(const OurWorkPtr& work);
  // For a catch block. A Refusal becomes an error that names the operation and the group.
  [[noreturn]] void rethrow(const Operation& operation, const std::exception& error) const;
  std::string label() const;
  void publish_label(const bridge::Team& team);
  bool replaces_gloo() const { return options_->gloo_fallback != nullptr; }
  TeamPtr team();
  TeamPtr form_on_first_use();

  // The options of a group that is made from this one. `opts` may be null.
  c10::intrusive_ptr<GroupOptions> child_options(const c10::intrusive_ptr<Options>& opts) const;
  c10::intrusive_ptr<c10d::Backend> make_child(const Membership& membership,
                                               c10::intrusive_ptr<GroupOptions> options);

  // profiling.cpp
  void record_param_comms(const Operation& operation, int64_t number, const Plan& plan,
                          bool blocking, int peer) const;

  // It must stay the first member.
  const GlooLayout gloo_layout_;
  // Kept for shrink() and reconfigure(), which form their teams through it.
  const c10::intrusive_ptr<c10d::Store> store_;
  const c10::intrusive_ptr<GroupOptions> options_;
  // Another thread may abort or describe the group while reconfigure() replaces the team.
  mutable std::mutex team_mutex_;
  TeamPtr team_;
  GroupStreams streams_;
  std::atomic<bool> label_published_ = false;
  // Counts of the calls so far. A refused collective counts too.
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<uint64_t> transfers_ = 0;
  std::atomic<bool> is_timed_ = false;
  const Stopwatch::LastEnd last_end_ = std::make_shared<Stopwatch::LastEnd::element_type>();

  std::mutex region_mutex_;
  std::atomic<bool> region_open_ = false;
  std::vector<OurWorkPtr> region_;

  // Some versions of PyTorch split or merge a backend once for each device type, and keep only the
  // first result.
  std::mutex child_mutex_;
  c10::weak_intrusive_ptr<c10d::Store> child_store_{c10::intrusive_ptr<c10d::Store>()};
  c10::weak_intrusive_ptr<c10d::Backend> child_{c10::intrusive_ptr<c10d::Backend>()};

  const std::string handle_;
  std::mutex reconfigure_mutex_;
  // Those of the last reconfigure(), by rank.
  std::vector<std::string> member_handles_;
};

}  // namespace ucc_rs
