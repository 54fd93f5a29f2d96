// send and recv.
#include "backend/backend.h"
#include "tensors/arguments.h"
#include "tensors/overlap.h"

namespace ucc_rs {
namespace {

// A message does not queue behind other calls, so it is staged as it is posted. If that would take
// long, or on an accelerator, only its copy is allocated then.
class TransferPlan final : public Plan {
 public:
  TransferPlan(const at::Tensor& tensor, Access access, Queues& queues)
      : operand_(tensor, "tensor", access), storage_(tensor.storage()), access_(access) {
    inputs_.push_back(tensor);
    results_.push_back(tensor);
    const bool receives = access == Access::kWrite;
    if (receives) {
      require_no_self_overlap(operand_);
    }
    device_ = operand_.device();
    if (device_.is_cpu()) {
      has_long_work() ? operand_.allocate() : start();
      return;
    }
    place_on(queues.get(device_, receives ? Queues::Use::kReceives : Queues::Use::kSends));
    const c10::StreamGuard guard(order()->queue()->stream());
    operand_.allocate();
  }

  void start() override {
    if (access_ == Access::kWrite) {
      operand_.allocate();
    } else {
      operand_.copy_in();
    }
  }

  bridge::Span span() const { return operand_.span(); }

  bridge::Step next_step() override { throw std::logic_error("a message has no steps"); }

  void finish() override {
    if (access_ == Access::kWrite) {
      operand_.copy_out();
    }
    operand_.drop_copy();
  }

 private:
  int64_t next_cost() const override { return operand_.staging_cost(); }

  Operand operand_;
  const at::Storage storage_;
  const Access access_;
};

}  // namespace

WorkPtr Backend::transfer(const Operation& operation, Tensors& tensors, std::optional<int> peer,
                          int tag) {
  publish_label();
  const bool sends = operation.type == c10d::OpType::SEND;
  std::unique_ptr<TransferPlan> plan;
  try {
    if (peer) {
      checked_rank(*peer, size_, sends ? "dst" : "src");
    }
    UCC_RS_REQUIRE(tag >= 0, "`tag` is ", tag, ". Pass a tag that is not negative.");
    plan = std::make_unique<TransferPlan>(only(tensors, "tensor"),
                                          sends ? Access::kRead : Access::kWrite, queues_);
  } catch (const Refusal& refusal) {
    reject(operation, refusal);
  }
  const bridge::Span data = plan->span();
  auto work = make_work(operation, std::move(plan), /*blocking=*/false);
  work->set_number(++transfers_);
  work->call()->start([&](size_t handle) {
    return sends ? team().send(data, *peer, tag, handle)
                 : team().recv(data, peer.value_or(-1), tag, handle);
  });
  join_region(work);
  return work;
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return transfer(UCC_RS_OPERATION("send", SEND), tensors, destination, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return transfer(UCC_RS_OPERATION("recv", RECV), tensors, source, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return transfer({"recv", "ucc_rs:recvAnySource", c10d::OpType::RECVANYSOURCE}, tensors,
                  std::nullopt, tag);
}

}  // namespace ucc_rs
