#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

namespace fake {
namespace {

constexpr size_t kAddressSpace = size_t{256} << 30;
constexpr size_t kPage = 64 << 10;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
// The longest copy that FAKE_DRIVER_FAULT=corrupt_between_devices leaves alone.
constexpr size_t kLongestSoundCopy = 64 << 10;

std::mutex mutex;
auto& ranges = *new std::map<const char*, Range>;
std::atomic<double> rate_within_device, rate_between_devices, rate_with_host;

char* map_address_space(int protection) {
  void* start = mmap(nullptr, kAddressSpace, protection, kAnonymous, -1, 0);
  return start != MAP_FAILED ? static_cast<char*>(start) : (std::abort(), nullptr);
}

int location_of(const void* address) {
  const auto range = find_range(address);
  return range ? range->location : kHost;
}

}  // namespace

Range reserve(Range::Kind kind, size_t bytes, int device) {
  static char* const real = map_address_space(PROT_READ | PROT_WRITE);
  static char* const seen =
      std::getenv("FAKE_UNIFIED_MEMORY") != nullptr ? real : map_address_space(PROT_NONE);
  static std::atomic<size_t> used = 0;
  const size_t whole = (bytes + kPage - 1) / kPage * kPage;
  const size_t at = used.fetch_add(whole);
  if (at + whole > kAddressSpace) {
    std::abort();
  }
  return {kind, seen + at, bytes, real + at, device, device};
}

bool add_range(const Range& range) {
  const std::lock_guard lock(mutex);
  const auto after = ranges.lower_bound(range.start + range.bytes);
  if (after != ranges.begin()) {
    const Range& last = std::prev(after)->second;
    if (last.start + last.bytes > range.start) {
      return false;
    }
  }
  return ranges.emplace(range.start, range).second;
}

void remove_range(const Range& range) {
  if (range.location != kHost) {
    mmap(range.backing, range.bytes, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0);
  }
  const std::lock_guard lock(mutex);
  ranges.erase(range.start);
}

std::optional<Range> find_range(const void* address, size_t bytes) {
  const auto* start = static_cast<const char*>(address);
  const std::lock_guard lock(mutex);
  const auto after = ranges.upper_bound(start);
  if (after == ranges.begin()) {
    return std::nullopt;
  }
  const Range& range = std::prev(after)->second;
  return start + bytes <= range.start + range.bytes ? std::optional(range) : std::nullopt;
}

bool is_pinned(const void* address) {
  const auto range = find_range(address);
  return range && (range->kind == Range::kPinned || range->kind == Range::kRegistered);
}

char* backing(const void* address) {
  auto* start = static_cast<char*>(const_cast<void*>(address));
  const auto range = find_range(address);
  return range ? range->backing + (start - range->start) : start;
}

void set_copy_rates(double within_device, double between_devices, double with_host) {
  rate_within_device = within_device;
  rate_between_devices = between_devices;
  rate_with_host = with_host;
}

Clock::duration account_for_copy(const void* to, const void* from, size_t bytes) {
  const int target = location_of(to), source = location_of(from);
  double rate = rate_with_host;
  if (target == kHost) {
    fake_counters.device_to_host += source != kHost ? bytes : 0;
  } else if (source == kHost) {
    fake_counters.host_to_device += bytes;
  } else if (source == target) {
    fake_counters.within_device += bytes;
    rate = rate_within_device;
  } else {
    fake_counters.between_devices += bytes;
    rate = rate_between_devices;
  }
  return std::chrono::ceil<Clock::duration>(
      std::chrono::duration<double>(rate > 0 ? bytes / rate : 0));
}

void launch_copy(Stream& stream, void* to, const void* from, size_t bytes) {
  const int target = location_of(to), source = location_of(from);
  const bool corrupts = bytes > kLongestSoundCopy && target != source && target != kHost &&
                        source != kHost && has_fault("corrupt_between_devices");
  const auto copy = [=, to = backing(to), from = backing(from)] {
    // The host may be polling a word that this copy writes, to learn of the copies before it.
    std::atomic_thread_fence(std::memory_order_release);
    std::memmove(to, from, bytes);
    if (corrupts) {
      to[bytes - 1] ^= 1;
    }
  };
  stream.launch(copy, account_for_copy(to, from, bytes));
}

}  // namespace fake
