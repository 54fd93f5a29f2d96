// ucc_rs.Options.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "base/torch_versions.h"

namespace ucc_rs {

constexpr const char* kBackendName = "ucc_rs";
// What errors call a group that PyTorch has not named.
constexpr const char* kStandaloneName = "standalone";

// What logs, errors and describe() call a group.
inline std::string group_label(const std::string& description, const std::string& name) {
  return description.empty() || description == "undefined" ? name : description;
}

inline void require_valid_timeout(std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(timeout.count() >= 0, "`timeout` is negative. Pass a positive duration.");
}

// Where a rank stands in a group that is about to form.
struct Membership {
  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  int size;
  // The global ranks that the members have in the group that they come from, if there is one.
  std::vector<size_t> former_ranks = {};
};

// Makes a backend of the real Gloo, for ranks that cannot use ours for the given reason.
using GlooFallback = std::function<c10::intrusive_ptr<c10d::Backend>(
    const Membership&, std::chrono::milliseconds timeout, const std::string& reason)>;

// A setting that is left unset comes from the environment.
struct GroupOptions final : c10d::Backend::Options {
  explicit GroupOptions(const char* backend = kBackendName) : c10d::Backend::Options(backend) {}

  c10::intrusive_ptr<GroupOptions> copy() const { return c10::make_intrusive<GroupOptions>(*this); }

  c10::intrusive_ptr<c10d::Backend::Options> clone() const UCC_RS_OVERRIDE_IF_PRESENT {
    return copy();
  }

  // For a group that gets new members. A world numbers the job's processes anew, but a subgroup's
  // new ranks mean nothing outside it.
  void forget_global_ranks() {
    is_standalone |= !global_ranks_in_group.empty();
    global_ranks_in_group.clear();
  }

  // The description that PyTorch will give the group once it has formed.
  std::string coming_desc;
  std::optional<std::string> engine;
  std::optional<bool> deterministic;
  // Whether the group's ranks are numbered apart from those of PyTorch's world.
  bool is_standalone = false;
  // Set if the program asked for Gloo.
  GlooFallback gloo_fallback;
};

}  // namespace ucc_rs
