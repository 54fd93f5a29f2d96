// ucc_rs.Options.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/torch_versions.h"

namespace ucc_rs {

constexpr const char* kBackendName = "ucc_rs";

// A setting that is left unset comes from the environment.
struct GroupOptions final : c10d::Backend::Options {
  GroupOptions() : c10d::Backend::Options(kBackendName) {}

  c10::intrusive_ptr<GroupOptions> copy() const { return c10::make_intrusive<GroupOptions>(*this); }

  c10::intrusive_ptr<c10d::Backend::Options> clone() const UCC_RS_OVERRIDE_IF_PRESENT {
    return copy();
  }

  std::optional<std::string> engine;
  std::optional<bool> deterministic;
  // From shrink() until the group has formed: the global ranks that its members had before.
  std::vector<size_t> former_ranks;
};

}  // namespace ucc_rs
