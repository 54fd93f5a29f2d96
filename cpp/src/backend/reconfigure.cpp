// Moves a backend to another set of ranks, which name each other by handles.
#include <c10/util/hash.h>

#include <algorithm>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <unordered_map>

#include "backend/backend.h"
#include "base/interpreter.h"
#include "bridge/store.h"

#ifdef C10D_BACKEND_HAS_RECONFIGURE
namespace ucc_rs {
namespace {

using Handles = std::vector<c10d::ReconfigureHandle>;

Handles handles_by_rank(const c10d::ReconfigureOptions& opts) {
  Handles handles =
      std::visit([](const auto& all) { return Handles(all.begin(), all.end()); }, opts.handles);
  if (!std::holds_alternative<Handles>(opts.handles)) {
    std::ranges::sort(handles);
  }
  std::set<std::string_view> seen;
  for (const std::string& handle : handles) {
    TORCH_CHECK(handle.starts_with(c10::str(kBackendName, ':')), "reconfigure: \"", handle,
                "\" is not a handle of ucc_rs. Pass those that the ranks get from "
                "get_reconfigure_handle. Where one rank has UCC_RS_REPLACE_GLOO=1, all need it.");
    TORCH_CHECK(seen.insert(handle).second, "reconfigure: `handles` holds \"", handle,
                "\" twice. Pass each rank's handle once.");
  }
  return handles;
}

// As on Gloo, a uuid serves once. Each rank has a key of its own, so all find out at once.
void claim(const c10::intrusive_ptr<c10d::Store>& store, int64_t uuid, int rank,
           std::chrono::milliseconds timeout) {
  const rust::String key = c10::str("reconfigure/", uuid, "/claimed/", rank);
  InterruptibleStore interruptible(store, timeout);
  rust::Vec<uint8_t> value;
  bool is_used = false;
  try {
    is_used = interruptible.get(key, value);
    interruptible.write(key, {1}, /*appends=*/false);
  } catch (const std::exception& error) {
    if (interruptible.interruption()) {
      std::rethrow_exception(interruptible.interruption());
    }
    C10_THROW_ERROR(DistBackendError, c10::str("reconfigure: the store failed: ", error.what()));
  }
  TORCH_CHECK(!is_used, "reconfigure: the uuid ", uuid,
              " was already used. Pass a new one, also after an attempt that failed.");
}

// In the form that the engine's TeamOptions::former_ranks has.
std::vector<size_t> ranks_among(const Handles& before, const Handles& handles) {
  std::unordered_map<std::string_view, size_t> known;
  for (size_t rank = 0; rank < before.size(); ++rank) {
    known[before[rank]] = rank;
  }
  std::vector<size_t> ranks;
  for (const std::string& handle : handles) {
    ranks.push_back(known.contains(handle) ? known[handle] : SIZE_MAX);
  }
  return ranks;
}

}  // namespace

c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  return handle_;
}

// It makes no call on the current team, so it does not matter what state that or its ranks are in.
WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& opts) {
  Handles handles = handles_by_rank(opts);
  const auto own = std::ranges::find(handles, handle_);
  TORCH_CHECK(own != handles.end(), "reconfigure: `handles` lacks this rank's own, \"", handle_,
              "\". Only the ranks of the new group call reconfigure.");
  const int rank = static_cast<int>(own - handles.begin());
  const auto timeout = opts.timeout.value_or(options_->timeout);
  require_valid_timeout(timeout);

  const WithoutGil released;
  const std::lock_guard lock(reconfigure_mutex_);
  claim(store_, opts.uuid, rank, timeout);
  // Ranks that pass different handles get different prefixes, and so cannot form a wrong group.
  const std::string prefix =
      c10::str("reconfigure/", opts.uuid, '/', c10::sha1(c10::Join(",", handles)).str());
  try {
    regroup({c10::make_intrusive<c10d::PrefixStore>(prefix, store_), rank,
             static_cast<int>(handles.size()), ranks_among(member_handles_, handles)},
            timeout);
  } catch (const c10::DistBackendError& error) {
    C10_THROW_ERROR(DistBackendError,
                    c10::str("reconfigure: ", error.what_without_backtrace(),
                             " Ranks are numbered as in `handles`, where this one is ", rank,
                             ". All must pass the same uuid, and the same handles in one order."));
  }
  member_handles_ = std::move(handles);
  return c10::make_intrusive<RegionWork>(rank, std::vector<OurWorkPtr>());
}

}  // namespace ucc_rs
#endif
