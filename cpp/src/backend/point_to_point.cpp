// send and recv.
#include "backend/backend.h"
#include "tensors/arguments.h"

namespace ucc_rs {
namespace {

// A message does not queue behind other calls, so it is staged as it is posted. If that would take
// long, only its copy is allocated then. On an accelerator the engine says when.
class MessagePlan final : public Plan {
 public:
  MessagePlan(const at::Tensor& tensor, Access access, GroupStreams& streams)
      : operand_(tensor, "tensor", access), storage_(tensor.storage()) {
    inputs_.push_back(tensor);
    results_.push_back(tensor);
    device_ = operand_.device();
    if (device_.is_cpu() || operand_.numel() == 0) {
      has_long_work() ? operand_.allocate() : start();
      return;
    }
    using Use = GroupStreams::Use;
    run_on(streams.get(device_, access == Access::kWrite ? Use::kReceives : Use::kSends));
    DeviceStream& stream = *stream_sync()->device_stream();
    const auto guard = stream.enter();
    operand_.allocate();
    if (access == Access::kWrite) {
      operand_.warm_up(stream);
    }
  }

  void start() override {
    const auto guard = enter_stream();
    operand_.start();
  }

  bridge::Span span() const { return operand_.span(); }
  bool is_dense_on_cpu() const { return device_.is_cpu() && !operand_.staged(); }

  bridge::Step next_step() override { throw std::logic_error("a message has no steps"); }

  void finish() override {
    const auto guard = enter_stream();
    operand_.finish();
  }

 private:
  int64_t next_cost() const override { return operand_.staging_cost(); }

  Operand operand_;
  const at::Storage storage_;
};

}  // namespace

WorkPtr Backend::transfer(const Operation& operation, Tensors& tensors, std::optional<int> peer,
                          int tag, bool waits) {
  const TeamPtr team = this->team();
  publish_label(*team);
  const bool sends = operation.type == OpType::SEND;
  std::unique_ptr<MessagePlan> plan;
  try {
    if (peer) {
      checked_rank(*peer, size_, sends ? "dst" : "src");
    }
    UCC_RS_REQUIRE(tag >= 0, "`tag` is ", tag, ". Pass a tag that is not negative.");
    plan = std::make_unique<MessagePlan>(only(tensors, "tensor"),
                                         sends ? Access::kRead : Access::kWrite, streams_);
  } catch (const Refusal& refusal) {
    rethrow(operation, refusal);
  }
  const bridge::Message message{plan->span(), sends, peer.value_or(-1), static_cast<uint32_t>(tag)};
  const uint64_t number = count_call(transfers_);
  if (peer && plan->is_dense_on_cpu() && may_skip_queue() && team->try_message(message, waits)) {
    return c10::make_intrusive<FinishedWork>(operation.name, rank_, operation.type, number, tensors,
                                             Ending{.sender = sends ? -1 : *peer});
  }
  // Gloo takes no other message, and a staged receive would copy all of its buffer back.
  const bool follows_gloo = replaces_gloo() && plan->is_dense_on_cpu();
  auto work =
      make_work(team, operation, number, std::move(plan), /*blocking=*/false, peer.value_or(-1));
  if (follows_gloo) {
    work->call()->follow_gloo();
  }
  work->call()->forbid_resizing();
  work->call()->start([&](bridge::CallHandle call) { return team->post_message(call, message); });
  join_region(work);
  return work;
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return transfer({"send", OpType::SEND}, tensors, destination, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return transfer({"recv", OpType::RECV}, tensors, source, tag);
}

WorkPtr Backend::recv_blocking(Tensors& tensors, int source, int tag) {
  return transfer({"recv", OpType::RECV}, tensors, source, tag, /*waits=*/true);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return transfer({"recv", OpType::RECVANYSOURCE}, tensors, std::nullopt, tag);
}

}  // namespace ucc_rs
