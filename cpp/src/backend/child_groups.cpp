// Groups that are made from another: by splitting, merging and shrinking.
#include <c10/util/hash.h>

#include <algorithm>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend/backend.h"
#include "base/interpreter.h"

namespace ucc_rs {
namespace {

// torch.distributed.distributed_c10d.SHRINK_ABORT
constexpr int kShrinkAbort = 1;

// A program may have set the list to any length.
size_t global_rank(const GroupOptions& options, size_t rank) {
  const auto& ranks = options.global_ranks_in_group;
  return rank < ranks.size() ? ranks[rank] : rank;
}

}  // namespace

c10::intrusive_ptr<GroupOptions> Backend::child_options(
    const c10::intrusive_ptr<Options>& opts) const {
  auto options = options_->copy();
  // In a group of several backends, `opts` may be meant for another one.
  if (const auto* own = dynamic_cast<const GroupOptions*>(opts.get())) {
    options->engine = own->engine;
    options->deterministic = own->deterministic;
  }
  if (opts) {
    options->timeout = opts->timeout;
    options->group_name = opts->group_name;
    options->group_desc = opts->group_desc;
  }
  options->coming_desc = opts ? opts->group_desc : "";
  options->global_ranks_in_group.clear();
  return options;
}

c10::intrusive_ptr<c10d::Backend> Backend::make_child(const Membership& membership,
                                                      c10::intrusive_ptr<GroupOptions> options) {
  const WithoutGil released;
  const std::lock_guard lock(child_mutex_);
  if (auto child = child_.lock(); child && child_store_.lock() == membership.store) {
    return child;
  }
  auto child = make_backend(membership, std::move(options));
  child_store_ = membership.store;
  child_ = child;
  return child;
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<Options>& opts,
                                                 const int& rank, const int& size) {
  auto options = child_options(opts);
  // The members come from several worlds, whose global ranks clash.
  options->is_standalone = true;
  return make_child({store, rank, size}, std::move(options));
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& opts) {
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "`split_ranks` holds ", rank,
                      ", which is out of range. Pass ranks of the parent group, 0 to ", size_ - 1,
                      ".");
  }
  const auto member = std::ranges::find(ranks, rank_);
  if (member == ranks.end()) {
    return nullptr;
  }
  auto options = child_options(opts);
  for (const int rank : ranks) {
    options->global_ranks_in_group.push_back(global_rank(*options_, rank));
  }
  return make_child(
      {store, static_cast<int>(member - ranks.begin()), static_cast<int>(ranks.size())},
      std::move(options));
}

// It makes no call on this group, so it does not matter what state that or the excluded ranks are
// in.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<Options>& opts) {
  const std::set<int64_t> leaving(excluded.begin(), excluded.end());
  for (const int64_t rank : leaving) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_ && rank != rank_, "`ranks_to_exclude` holds ", rank,
                      ". Pass ranks of the group, 0 to ", size_ - 1, ", other than the caller's.");
  }
  auto options = child_options(opts);
  const bool sets_timeout = opts && opts->timeout != GroupOptions().timeout;
  options->timeout = sets_timeout ? opts->timeout : options_->timeout;
  options->group_name = c10::str(label(), " without ", c10::Join(", ", leaving));

  // PyTorch numbers the ranks of a shrunk world anew, and errors follow it.
  const bool renumbers = options_->global_ranks_in_group.empty() || pg_desc_ == "default_pg";
  if (!pg_uid_.empty()) {
    options->coming_desc = renumbers ? "default:shrunken" : pg_uid_ + ":shrunk";
  }
  std::vector<size_t> former_ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (!leaving.contains(rank)) {
      former_ranks.push_back(global_rank(*options_, rank));
    }
  }
  if (!renumbers) {
    options->global_ranks_in_group.assign(former_ranks.begin(), former_ranks.end());
  }
  if ((flags & kShrinkAbort) != 0) {
    abort();
  }
  // Ranks that exclude different ranks get different prefixes, and so cannot form a wrong group.
  const std::string prefix = "shrink/" + c10::sha1(c10::Join(",", leaving)).str();
  const auto before = std::distance(leaving.begin(), leaving.lower_bound(rank_));
  return make_backend(
      {c10::make_intrusive<c10d::PrefixStore>(prefix, store_), rank_ - static_cast<int>(before),
       size_ - static_cast<int>(leaving.size()), std::move(former_ranks)},
      std::move(options));
}

}  // namespace ucc_rs
