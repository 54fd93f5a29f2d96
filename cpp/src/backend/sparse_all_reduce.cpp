// all_reduce of a sparse COO tensor, as three all_gathers: of each rank's shape and number of
// entries, of the indices and of the values. Every rank then adds up the entries in rank order.
#include <ATen/ATen.h>
#include <ATen/SparseTensorImpl.h>

#include <vector>

#include "backend/backend.h"
#include "base/dtype.h"
#include "base/plain_aten.h"
#include "tensors/arguments.h"

namespace ucc_rs {
namespace {

class SparsePlan final : public Plan {
 public:
  SparsePlan(const at::Tensor& tensor, at::TensorList results, int rank, int size)
      : rank_(rank), size_(size), type_(tensor.scalar_type()), shape_(tensor.sizes()) {
    inputs_.push_back(tensor);
    results_.assign(results.begin(), results.end());
  }

  bridge::Step next_step() override {
    const PlainAten guard;
    switch (--remaining_) {
      case 2: take_entries(); return gather(header(), headers_, std::vector<int64_t>(size_, 1));
      case 1: read_headers(); return gather(own_.indices, all_.indices, counts_);
      default: return gather(own_.values, all_.values, counts_);
    }
  }

  void finish() override {
    const PlainAten guard;
    const Entries sum = merged(all_.indices.t(), all_.values);
    for (const at::Tensor& result : results_) {
      const bool copies = results_.size() > 1;
      sparse(result).set_indices_and_values_unsafe(
          sum.indices.t().clone(at::MemoryFormat::Contiguous),
          sum.values.to(type_, /*non_blocking=*/false, copies));
      sparse(result).set_coalesced(true);
    }
    own_ = all_ = {};
  }

 private:
  // Sorting an entry costs as much as copying this many elements.
  static constexpr int64_t kSortCost = 64;

  int64_t next_cost() const override {
    const auto cost = [](const at::Tensor& values) {
      return values.numel() + kSortCost * values.size(0);
    };
    switch (remaining_) {
      case 3: return cost(sparse(inputs_.front()).values());
      case 0: return cost(all_.values);
      default: return own_.indices.numel() + own_.values.numel();
    }
  }

  // One row for each entry, so that the entries of several ranks can be laid end to end.
  struct Entries {
    at::Tensor indices;
    at::Tensor values;
  };

  static at::SparseTensorImpl& sparse(const at::Tensor& tensor) {
    return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
  }

  // Adds up the entries that have equal indices, in the order given.
  Entries merged(const at::Tensor& indices, const at::Tensor& values) const {
    const at::Tensor wide = values.to(accumulation_type(type_));
    const at::Tensor sum =
        at::_sparse_coo_tensor_unsafe(indices, wide, shape_, wide.options().layout(at::kSparse))
            .coalesce();
    return {sum._indices().t().contiguous(), sum._values().contiguous()};
  }

  void take_entries() {
    // Held so that finish() does not drop what may be the last reference to them.
    for (const at::Tensor& result : results_) {
      replaced_.push_back({sparse(result).indices(), sparse(result).values()});
    }
    const auto alias = [](const at::Tensor& tensor) {
      return Operand(tensor, "tensor", Access::kRead)
          .alias(tensor.scalar_type())
          .view(tensor.sizes());
    };
    const at::SparseTensorImpl& input = sparse(inputs_.front());
    own_ = merged(alias(input.indices()), alias(input.values()));
    own_.values = own_.values.to(type_);
  }

  at::Tensor header() const {
    std::vector<int64_t> fields{own_.indices.size(0), own_.indices.size(1)};
    fields.insert(fields.end(), shape_.begin(), shape_.end());
    return at::tensor(fields, at::kLong).unsqueeze(0);
  }

  void read_headers() {
    const auto fields_of = [&](int rank) {
      const int64_t width = headers_.size(1);
      return at::IntArrayRef(headers_.data_ptr<int64_t>() + rank * width, width);
    };
    const at::IntArrayRef first = fields_of(0);
    for (int rank = 0; rank < size_; ++rank) {
      const at::IntArrayRef fields = fields_of(rank);
      UCC_RS_REQUIRE(fields.slice(1) == first.slice(1), "rank ", rank,
                     " passed a sparse tensor of shape ", fields.slice(2), " with ", fields[1],
                     " sparse dimensions, rank 0 one of shape ", first.slice(2), " with ", first[1],
                     ". Every rank must pass the same shape.");
      counts_.push_back(fields[0]);
    }
  }

  // Allocates `all`, and gathers `rows[rank]` rows from each rank into it.
  bridge::Step gather(const at::Tensor& own, at::Tensor& all, const std::vector<int64_t>& rows) {
    at::DimVector sizes(own.sizes());
    sizes[0] = std::reduce(rows.begin(), rows.end());
    all = at::empty(sizes, own.options());
    const auto parts = all.split_with_sizes(rows);
    parts[rank_].copy_(own);
    const auto span_of = [](const at::Tensor& part) {
      return bridge::Span{static_cast<uint8_t*>(part.data_ptr()), part.nbytes()};
    };
    spans_ = {span_of(parts[rank_])};
    std::ranges::transform(parts, std::back_inserter(spans_), span_of);
    return {.kind = bridge::Kind::AllGather,
            .dtype = engine_dtype(own.scalar_type()),
            .declared = engine_dtype(own.scalar_type()),
            .op = bridge::ReduceOp::Sum,
            .remaining = remaining_,
            .root = 0,
            .spans = spans_.data(),
            .inputs = {.span_count = 1, .parts = 0, .counts = nullptr},
            .outputs = {.span_count = parts.size(), .parts = 0, .counts = nullptr}};
  }

  const int rank_;
  const int size_;
  const at::ScalarType type_;
  const at::DimVector shape_;
  uint32_t remaining_ = 3;
  std::vector<Entries> replaced_;
  Entries own_;
  Entries all_;
  at::Tensor headers_;
  std::vector<int64_t> counts_;
  std::vector<bridge::Span> spans_;
};

}  // namespace

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return run_sparse(opts, tensors, [&] { return only(tensors, "tensor"); });
}

WorkPtr Backend::run_sparse(const c10d::AllreduceOptions& opts, const Tensors& results,
                            c10::function_ref<at::Tensor()> make_tensor) {
  return run({"all_reduce", OpType::_ALLREDUCE_SPARSE}, opts, [&] {
    const at::Tensor tensor = make_tensor();
    UCC_RS_REQUIRE(tensor.is_cpu(), "`tensor` is sparse and on ", tensor.device(),
                   ". Move it to the CPU, or convert it with to_dense().");
    UCC_RS_REQUIRE(tensor.is_sparse(), "`tensor` is not sparse COO. Convert it with to_sparse().");
    UCC_RS_REQUIRE(
        opts.reduceOp.op_ == c10d::ReduceOp::SUM,
        "`op` must be SUM for a sparse tensor. Convert it with to_dense() for other ops.");
    const at::ScalarType type = tensor.scalar_type();
    UCC_RS_REQUIRE(engine_dtype(type) < bridge::DType::Bits8 && !c10::isBarebonesUnsignedType(type),
                   "`tensor` is sparse and ", dtype_name(type),
                   ", which PyTorch cannot add. Convert it.");
    return std::make_unique<SparsePlan>(tensor, results, rank_, size_);
  });
}

}  // namespace ucc_rs
