#include "tensors/dense_plan.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/plain_aten.h"
#include "base/torch_versions.h"

namespace ucc_rs {
namespace {

at::Scalar premul_factor(const c10d::ReduceOp& op) {
  const auto* factor = dynamic_cast<const PremulFactor*>(op.supplement_.get());
  UCC_RS_REQUIRE(factor != nullptr,
                 "`op` is PREMUL_SUM without a factor. Pass ReduceOp.PREMUL_SUM(factor).");
  if (!factor->tensor_factor.defined()) {
    return factor->double_factor;
  }
  const PlainAten guard;
  return factor->tensor_factor.item();
}

int64_t staging_cost(const Side& side) {
  int64_t cost = 0;
  for (const Operand& operand : side.operands) {
    cost += operand.staging_cost();
  }
  return cost;
}

}  // namespace

void DensePlan::reduce_with(const c10d::ReduceOp& op) {
  op_ = op.op_ == c10d::ReduceOp::PREMUL_SUM ? bridge::ReduceOp::PremulSum : plain_op(op.op_);
  UCC_RS_REQUIRE(op_, "`op` is not a reduction. Pass one such as ReduceOp.SUM.");
  if (op_ == bridge::ReduceOp::PremulSum) {
    factor_ = premul_factor(op);
  }
}

void DensePlan::begin(bridge::Kind kind, size_t root) {
  PlannedStep& step = steps_.emplace_back();
  step.kind = kind;
  step.root = root;
}

Side& DensePlan::add(const at::Tensor& tensor, Argument argument, Access access) {
  Side& side = access == Access::kRead ? steps_.back().inputs : steps_.back().outputs;
  const Operand& added = side.operands.emplace_back(tensor, argument, access);
  const Operand& first = *steps_.back().first_operand();
  UCC_RS_REQUIRE(added.type() == first.type(), argument, " is ", dtype_name(added.type()), " but ",
                 first.argument(), " is ", dtype_name(first.type()), ". Give them one dtype.");
  if (storages_.empty()) {
    device_ = added.device();
  }
  UCC_RS_REQUIRE(added.device() == device_, argument, " is on ", added.device(),
                 " but another tensor of the call is on ", device_, ". Move them to one device.");
  if (storages_.empty() || !storages_.back().is_alias_of(tensor.storage())) {
    storages_.push_back(tensor.storage());
  }
  (access == Access::kRead ? inputs_ : results_).push_back(tensor);
  return side;
}

void DensePlan::add_each(at::TensorList tensors, const char* name, Access access) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    add(tensors[index], Argument(name, index), access);
  }
}

void DensePlan::update(const at::Tensor& tensor, Argument argument, bool reads, bool writes) {
  steps_.back().in_place = reads && writes;
  // The output comes first, because asking to write may move the tensor's memory.
  if (writes) {
    write(tensor, argument);
  }
  if (reads) {
    read(tensor, argument);
  }
  // Another rank writes this argument. If all pass an expanded view, all must refuse it, this one
  // too, or the group would fail with a mismatch.
  if (!writes) {
    steps_.back().inputs.operands.back().require_no_self_overlap();
  }
  // On every rank it counts as both an input and a result.
  if (reads != writes) {
    (writes ? inputs_ : results_).push_back(tensor);
  }
}

void DensePlan::copy_at_end(const at::Tensor& from, const at::Tensor& to, Argument argument) {
  if (final_copies_.empty()) {
    results_.clear();
  }
  final_copies_.emplace_back(Operand(from, argument, Access::kRead),
                             Operand(to, argument, Access::kWrite));
  storages_.push_back(to.storage());
  results_.push_back(to);
}

void DensePlan::seal() {
  if (steps_.empty()) {
    begin(bridge::Kind::Barrier);
  }
  for (PlannedStep& step : steps_) {
    choose_type(step);
  }
  // Each operand has checked itself, which is all that a call of one tensor needs.
  const PlannedStep& first = first_step();
  const size_t operands = first.inputs.operands.size() + first.outputs.operands.size();
  if (steps_.size() > 1 || (operands > 1 && !first.in_place)) {
    resolve_overlaps();
  }
}

void DensePlan::choose_type(PlannedStep& step) const {
  if (step.first_operand() == nullptr) {
    return;
  }
  const Operand& first = *step.first_operand();
  const at::ScalarType type = first.type();
  const bool widens = op_ && (factor_ || c10::isFloat8Type(type));
  step.declared = type;
  step.type = widens ? accumulation_type(type) : type;
  UCC_RS_REQUIRE(!op_ || bridge::op_supports(*op_, engine_dtype(step.type)), "`op` is ",
                 std::string(bridge::op_name(*op_)), ", which is not defined for ",
                 dtype_name(type), ", the dtype of ", first.argument(),
                 ". Choose another op or convert the tensor.");
  UCC_RS_REQUIRE(!factor_ || !factor_->isComplex() || c10::isComplexType(type),
                 "`op` has a complex factor, but ", first.argument(), " is ", dtype_name(type),
                 ". Pass a real factor.");
  if (!widens) {
    return;
  }
  for (Operand& input : step.inputs.operands) {
    input.stage_as(step.type);
  }
  if (step.type != type || step.in_place) {
    for (Operand& output : step.outputs.operands) {
      output.stage_as(step.type);
    }
  }
}

void DensePlan::resolve_overlaps() {
  c10::SmallVector<Operand*, 16> operands;
  c10::SmallVector<bridge::Operand, 16> bridged;
  for (size_t index = 0; index < steps_.size(); ++index) {
    PlannedStep& step = steps_[index];
    for (Side* side : {&step.inputs, &step.outputs}) {
      for (Operand& operand : side->operands) {
        // An all_to_all never runs in place.
        const bool has_own_part =
            step.kind != bridge::Kind::AllToAll &&
            (side->operands.size() == 1 || &operand == &side->operands[rank_]);
        const size_t parts = side->is_split ? size_ : 1;
        operands.push_back(&operand);
        bridged.push_back(operand.to_bridge(index, has_own_part ? parts : 0));
      }
    }
  }
  const int64_t overlapping = bridge::find_overlaps(bridged.data(), bridged.size(), rank_);
  if (overlapping >= 0 && outputs_may_overlap_) {
    // finish() copies the outputs back in order.
    std::ranges::for_each(operands, [](Operand* operand) { operand->set_staged(true); });
    return;
  }
  UCC_RS_REQUIRE(overlapping < 0, operands[overlapping]->argument(),
                 " overlaps another output of the call. Give each output its own memory; "
                 "note that [tensor] * n repeats one tensor.");
  for (size_t index = 0; index < operands.size(); ++index) {
    operands[index]->set_staged(bridged[index].is_staged);
  }
}

void DensePlan::prepare_device(bool may_reduce_there) {
  DeviceStream& stream = *stream_sync()->device_stream();
  const auto guard = stream.enter();
  for (PlannedStep& step : steps_) {
    for (Operand& input : step.inputs.operands) {
      input.warm_up(stream, factor_);
      input.allocate();
    }
    for (Operand& output : step.outputs.operands) {
      output.warm_up(stream);
      if (!step.in_place) {
        output.allocate();
      }
    }
    if (op_ && may_reduce_there && step.first_operand() != nullptr) {
      stream.warm_up_reduce(step.first_operand()->span().bytes, size_, engine_dtype(step.type),
                            *op_);
    }
  }
}

bridge::Side DensePlan::append_spans(const Side& side) {
  for (const Operand& operand : side.operands) {
    spans_.push_back(operand.span());
  }
  return {.span_count = side.operands.size(),
          .parts = side.is_split ? static_cast<size_t>(size_) : 0,
          .counts = side.counts.empty() ? nullptr : side.counts.data()};
}

// Copies the inputs of all steps at once, since an early one may overwrite a later one's.
void DensePlan::make_copies() {
  for (PlannedStep& step : steps_) {
    for (Operand& input : step.inputs.operands) {
      input.start(factor_);
    }
    for (Operand& output : step.outputs.operands) {
      if (step.in_place && output.staged()) {
        output.share_copy_of(step.inputs.operands.front());
      }
      output.start();
    }
  }
}

// The copies are made before the first step, and are copied back or freed after the last.
int64_t DensePlan::next_cost() const {
  if (next_ > 0 && next_ < steps_.size()) {
    return 0;
  }
  int64_t cost = 0;
  for (const PlannedStep& step : steps_) {
    cost += std::max(staging_cost(step.inputs), next_ == 0 ? 0 : staging_cost(step.outputs));
  }
  for (const auto& [from, to] : final_copies_) {
    cost += next_ == 0 ? 0 : to.numel();
  }
  return cost;
}

bridge::Step DensePlan::next_step() {
  const auto guard = enter_stream();
  if (next_ == 0) {
    make_copies();
  }
  return to_bridge(next_++);
}

std::optional<bridge::Step> DensePlan::direct_step() {
  const bool is_direct =
      device_.is_cpu() && steps_.size() == 1 && final_copies_.empty() &&
      staging_cost(first_step().inputs) + staging_cost(first_step().outputs) == 0;
  return is_direct ? std::optional(to_bridge(0)) : std::nullopt;
}

bridge::Step DensePlan::to_bridge(size_t index) {
  const PlannedStep& step = steps_[index];
  spans_.clear();
  const bridge::Side inputs = append_spans(step.inputs);
  const bridge::Side outputs = append_spans(step.outputs);
  return {.kind = step.kind,
          .dtype = engine_dtype(step.type),
          .declared = engine_dtype(step.declared),
          .op = op_.value_or(bridge::ReduceOp::Sum),
          .remaining = static_cast<uint32_t>(steps_.size() - index - 1),
          .root = step.root,
          .spans = spans_.data(),
          .inputs = inputs,
          .outputs = outputs};
}

void DensePlan::finish() {
  const auto guard = enter_stream();
  for (PlannedStep& step : steps_) {
    std::ranges::for_each(step.inputs.operands, &Operand::finish);
    std::ranges::for_each(step.outputs.operands, &Operand::finish);
  }
  for (const auto& [from, to] : final_copies_) {
    const PlainAten plain;
    const at::Tensor user = to.alias(to.type());
    user.copy_(from.alias(from.type()).view(user.sizes()));
  }
}

}  // namespace ucc_rs
