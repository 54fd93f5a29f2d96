#include "tensors/overlap.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace ucc_rs {
namespace {

struct Repeat {
  size_t stride;
  size_t count;
};

// An operand's memory: one run of adjacent bytes, repeated along axes of rising stride.
struct Footprint {
  explicit Footprint(const Operand& operand) : run(operand.end() - operand.begin()) {
    const Operand::Layout* layout = operand.layout();
    if (layout == nullptr) {
      return;
    }
    run = c10::elementSize(operand.type());
    for (size_t dim = 0; dim < layout->sizes.size(); ++dim) {
      if (layout->sizes[dim] > 1) {
        repeats.push_back({layout->strides[dim] * run, static_cast<size_t>(layout->sizes[dim])});
      }
    }
    std::ranges::sort(repeats, {}, &Repeat::stride);
    while (!repeats.empty() && repeats.front().stride == run) {
      run *= repeats.front().count;
      repeats.erase(repeats.begin());
    }
  }

  // Whether each axis steps over all the smaller ones, as in any slice of a dense tensor.
  bool nests() const {
    size_t reach = run;
    for (const Repeat& repeat : repeats) {
      if (repeat.stride < reach) {
        return false;
      }
      reach += (repeat.count - 1) * repeat.stride;
    }
    return true;
  }

  size_t run;
  std::vector<Repeat> repeats;
};

// Marks every run in `taken`, which has a bit for each `grain` bytes. False at the first clash.
bool claim(std::vector<bool>& taken, size_t grain, size_t first, size_t length,
           c10::ArrayRef<Repeat> repeats) {
  if (repeats.empty()) {
    for (size_t bit = first; bit < first + length; ++bit) {
      if (taken[bit]) {
        return false;
      }
      taken[bit] = true;
    }
    return true;
  }
  const size_t step = repeats.back().stride / grain;
  const auto inner = repeats.slice(0, repeats.size() - 1);
  for (size_t index = 0; index < repeats.back().count; ++index) {
    if (!claim(taken, grain, first + index * step, length, inner)) {
      return false;
    }
  }
  return true;
}

// The first operand that lands on memory already covered, or null. The map is as coarse as the
// layouts allow, so wide blocks cost one bit per row.
const Operand* first_clash(c10::ArrayRef<const Operand*> operands, uintptr_t end) {
  const uintptr_t begin = operands.front()->begin();
  std::vector<Footprint> footprints;
  size_t grain = 0;
  for (const Operand* operand : operands) {
    const Footprint& footprint = footprints.emplace_back(*operand);
    grain = std::gcd(std::gcd(grain, footprint.run), operand->begin() - begin);
    for (const Repeat& repeat : footprint.repeats) {
      grain = std::gcd(grain, repeat.stride);
    }
  }
  std::vector<bool> taken((end - begin) / grain);
  for (size_t index = 0; index < operands.size(); ++index) {
    const Footprint& footprint = footprints[index];
    const size_t first = (operands[index]->begin() - begin) / grain;
    if (!claim(taken, grain, first, footprint.run / grain, footprint.repeats)) {
      return operands[index];
    }
  }
  return nullptr;
}

}  // namespace

void require_no_self_overlap(const Operand& output) {
  UCC_RS_REQUIRE(output.layout() == nullptr || Footprint(output).nests() ||
                     first_clash({&output}, output.end()) == nullptr,
                 output.argument(),
                 " overlaps itself, as an expanded view does, so it cannot hold a result. Pass a "
                 "clone() of it.");
}

void require_disjoint(c10::ArrayRef<const Operand*> outputs) {
  for (size_t first = 0, next = 0; first < outputs.size(); first = next) {
    uintptr_t end = outputs[first]->end();
    for (next = first + 1; next < outputs.size() && outputs[next]->begin() < end; ++next) {
      end = std::max(end, outputs[next]->end());
    }
    if (next - first > 1) {
      const Operand* clash = first_clash(outputs.slice(first, next - first), end);
      UCC_RS_REQUIRE(clash == nullptr, clash->argument(),
                     " overlaps another output of the call. Give each output its own memory; "
                     "note that [tensor] * n repeats one tensor.");
    }
  }
}

}  // namespace ucc_rs
