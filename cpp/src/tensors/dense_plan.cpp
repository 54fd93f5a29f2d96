#include "tensors/dense_plan.h"

#include <algorithm>
#include <numeric>

#include "base/dtype.h"
#include "base/plain_aten.h"
#include "base/torch_versions.h"
#include "tensors/overlap.h"

namespace ucc_rs {
namespace {

bridge::ReduceOp engine_op(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return bridge::ReduceOp::Sum;
    case c10d::ReduceOp::PRODUCT: return bridge::ReduceOp::Product;
    case c10d::ReduceOp::MIN: return bridge::ReduceOp::Min;
    case c10d::ReduceOp::MAX: return bridge::ReduceOp::Max;
    case c10d::ReduceOp::AVG: return bridge::ReduceOp::Avg;
    case c10d::ReduceOp::BAND: return bridge::ReduceOp::BitAnd;
    case c10d::ReduceOp::BOR: return bridge::ReduceOp::BitOr;
    case c10d::ReduceOp::BXOR: return bridge::ReduceOp::BitXor;
    case c10d::ReduceOp::PREMUL_SUM: return bridge::ReduceOp::PremulSum;
    default: throw Refusal("`op` is not a reduction. Pass one such as ReduceOp.SUM.");
  }
}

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

}  // namespace

void DensePlan::reduce_with(const c10d::ReduceOp& op) {
  op_ = engine_op(op);
  if (op_ == bridge::ReduceOp::PremulSum) {
    factor_ = premul_factor(op);
  }
}

void DensePlan::begin(bridge::Kind kind, size_t root) {
  Exchange& exchange = exchanges_.emplace_back();
  exchange.kind = kind;
  exchange.root = root;
}

void DensePlan::add(Side& side, const at::Tensor& tensor, Argument argument, Access access) {
  const Operand& added = side.operands.emplace_back(tensor, argument, access);
  const Exchange& exchange = exchanges_.back();
  const Side& earliest = exchange.inputs.operands.empty() ? exchange.outputs : exchange.inputs;
  const Operand& model = earliest.operands.front();
  UCC_RS_REQUIRE(added.type() == model.type(), argument, " is ", dtype_name(added.type()), " but ",
                 model.argument(), " is ", dtype_name(model.type()), ". Give them one dtype.");
  if (storages_.empty()) {
    device_ = added.device();
  }
  UCC_RS_REQUIRE(added.device() == device_, argument, " is on ", added.device(),
                 " but another tensor of the call is on ", device_, ". Move them to one device.");
  if (access == Access::kWrite) {
    require_no_self_overlap(added);
  }
  if (storages_.empty() || !storages_.back().is_alias_of(tensor.storage())) {
    storages_.push_back(tensor.storage());
  }
}

Side& DensePlan::read(const at::Tensor& tensor, Argument argument) {
  add(exchanges_.back().inputs, tensor, argument, Access::kRead);
  inputs_.push_back(tensor);
  return exchanges_.back().inputs;
}

Side& DensePlan::write(const at::Tensor& tensor, Argument argument) {
  add(exchanges_.back().outputs, tensor, argument, Access::kWrite);
  results_.push_back(tensor);
  return exchanges_.back().outputs;
}

void DensePlan::read_each(const std::vector<at::Tensor>& tensors, const char* name) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    read(tensors[index], Argument(name, index));
  }
}

void DensePlan::write_each(const std::vector<at::Tensor>& tensors, const char* name) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    write(tensors[index], Argument(name, index));
  }
}

void DensePlan::update(const at::Tensor& tensor, Argument argument, bool reads, bool writes) {
  Exchange& exchange = exchanges_.back();
  exchange.in_place = reads && writes;
  // The output comes first, because asking to write may move the tensor's memory.
  if (writes) {
    add(exchange.outputs, tensor, argument, Access::kWrite);
  }
  if (reads) {
    add(exchange.inputs, tensor, argument, Access::kRead);
  }
  // In a collective some rank does write this argument. If all ranks pass an expanded view, they
  // must all refuse it for the group to stay usable.
  if (!writes) {
    require_no_self_overlap(exchange.inputs.operands.back());
  }
  inputs_.push_back(tensor);
  results_.push_back(tensor);
}

void DensePlan::seal() {
  if (exchanges_.empty()) {
    begin(bridge::Kind::Barrier);
  }
  for (Exchange& exchange : exchanges_) {
    choose_type(exchange);
  }
  if (exchanges_.size() > 1 || !first().in_place) {
    resolve_overlaps();
  }
}

void DensePlan::choose_type(Exchange& exchange) const {
  const Side& side = exchange.inputs.operands.empty() ? exchange.outputs : exchange.inputs;
  if (side.operands.empty()) {
    return;
  }
  const Operand& model = side.operands.front();
  const at::ScalarType type = model.type();
  const bool widens = op_ && (factor_ || c10::isFloat8Type(type));
  exchange.declared = type;
  exchange.type = widens ? accumulation_type(type) : type;
  UCC_RS_REQUIRE(!op_ || bridge::op_supports(*op_, engine_dtype(exchange.type)), "`op` is ",
                 std::string(bridge::op_name(*op_)), ", which is not defined for ",
                 dtype_name(type), ", the dtype of ", model.argument(),
                 ". Choose another op or convert the tensor.");
  UCC_RS_REQUIRE(!factor_ || !factor_->isComplex() || c10::isComplexType(type),
                 "`op` has a complex factor, but ", model.argument(), " is ", dtype_name(type),
                 ". Pass a real factor.");
  if (!widens) {
    return;
  }
  for (Operand& input : exchange.inputs.operands) {
    input.stage_as(exchange.type);
  }
  if (exchange.type != type || exchange.in_place) {
    for (Operand& output : exchange.outputs.operands) {
      output.stage_as(exchange.type);
    }
  }
}

void DensePlan::resolve_overlaps() {
  c10::SmallVector<const Operand*, 8> outputs;
  for (const Exchange& exchange : exchanges_) {
    for (const Operand& output : exchange.outputs.operands) {
      if (output.numel() > 0) {
        outputs.push_back(&output);
      }
    }
  }
  std::ranges::sort(outputs, {}, &Operand::begin);
  require_disjoint(outputs);

  // Staged outputs are written only after every input has been read. The others are dense and
  // disjoint, and so sorted by their ends too.
  outputs.erase(std::ranges::remove_if(outputs, &Operand::staged).begin(), outputs.end());
  for (Exchange& exchange : exchanges_) {
    for (Operand& input : exchange.inputs.operands) {
      auto output = std::ranges::upper_bound(outputs, input.begin(), {}, &Operand::end);
      for (; !input.staged() && output != outputs.end() && (*output)->begin() < input.end();
           ++output) {
        if (!is_own_part(exchange, input, **output)) {
          input.stage();
        }
      }
    }
  }
}

// The one overlap that the engine allows: this rank's input part is exactly its output part.
bool DensePlan::is_own_part(const Exchange& exchange, const Operand& input,
                            const Operand& output) const {
  const auto holds_own_part = [&](const Side& side, const Operand& operand) {
    return !side.operands.empty() &&
           &side.operands[side.operands.size() > 1 ? rank_ : 0] == &operand;
  };
  if (exchange.kind == bridge::Kind::AllToAll || !holds_own_part(exchange.inputs, input) ||
      !holds_own_part(exchange.outputs, output)) {
    return false;
  }
  const bridge::Span from = part(exchange.inputs, rank_);
  const bridge::Span to = part(exchange.outputs, rank_);
  return from.data == to.data && from.bytes == to.bytes;
}

bridge::Span DensePlan::part(const Side& side, int rank) const {
  if (!side.is_cut) {
    return side.operands[side.operands.size() > 1 ? rank : 0].span();
  }
  const Operand& whole = side.operands.front();
  if (side.counts.empty()) {
    const int64_t count = whole.numel() / size_;
    return whole.span(rank * count, count);
  }
  return whole.span(std::reduce(side.counts.begin(), side.counts.begin() + rank),
                    side.counts[rank]);
}

void DensePlan::append_spans(const Side& side) {
  const int parts = side.is_cut ? size_ : static_cast<int>(side.operands.size());
  for (int rank = 0; rank < parts; ++rank) {
    spans_.push_back(part(side, rank));
  }
}

// Copies the inputs of all exchanges at once, since an early one may overwrite a later one's.
void DensePlan::make_copies() {
  for (Exchange& exchange : exchanges_) {
    for (Operand& input : exchange.inputs.operands) {
      input.copy_in(factor_);
    }
    for (Operand& output : exchange.outputs.operands) {
      if (exchange.in_place && output.staged()) {
        output.share_copy_of(exchange.inputs.operands.front());
      }
      output.allocate();
    }
  }
}

// The copies are made before the first step, and are copied back or freed after the last.
int64_t DensePlan::next_cost() const {
  if (next_ > 0 && next_ < exchanges_.size()) {
    return 0;
  }
  int64_t cost = 0;
  for (const Exchange& exchange : exchanges_) {
    int64_t inputs = 0;
    int64_t outputs = 0;
    for (const Operand& input : exchange.inputs.operands) {
      inputs += input.staging_cost();
    }
    for (const Operand& output : exchange.outputs.operands) {
      outputs += output.staging_cost();
    }
    cost += next_ == 0 ? inputs : std::max(inputs, outputs);
  }
  return cost;
}

bridge::Step DensePlan::next_step() {
  if (next_ == 0) {
    make_copies();
  }
  const Exchange& exchange = exchanges_[next_++];
  spans_.clear();
  append_spans(exchange.inputs);
  const size_t input_count = spans_.size();
  append_spans(exchange.outputs);
  return {.kind = exchange.kind,
          .dtype = engine_dtype(exchange.type),
          .declared = engine_dtype(exchange.declared),
          .op = op_.value_or(bridge::ReduceOp::Sum),
          .remaining = static_cast<uint32_t>(exchanges_.size() - next_),
          .root = exchange.root,
          .spans = spans_.data(),
          .input_count = input_count,
          .output_count = spans_.size() - input_count};
}

void DensePlan::finish() {
  for (Exchange& exchange : exchanges_) {
    for (Operand& input : exchange.inputs.operands) {
      input.drop_copy();
    }
    for (Operand& output : exchange.outputs.operands) {
      output.copy_out();
      output.drop_copy();
    }
  }
}

}  // namespace ucc_rs
