// Part of accelerator.cpp. Caching allocators that miss about as often as PyTorch's own for CUDA.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <map>

#include "memory.h"

namespace fake {
namespace {

constexpr auto kType = c10::kPrivateUse1;
constexpr int kPoison = 0xdb;

// Each has the effect of taking one kind of call out of the shim.
enum Sabotage { kNone, kOurStreamsNeverWait, kUserStreamsNeverWait, kNothingIsRecorded };
std::atomic<int> sabotage = kNone;

c10::Device to_torch(const Device& device) {
  return {kType, static_cast<c10::DeviceIndex>(device.index)};
}

Device& from_torch(c10::Device device) {
  return device.has_index() ? Device::get(device.index()) : *Device::current();
}

Stream& from_torch(c10::Stream stream) {
  return from_torch(stream.device()).stream(stream.id());
}

// A freed block is poisoned on its stream, and is that stream's again at once. If other streams
// were recorded, both wait until those have got to where they were then.
class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Stream& stream = current_stream();
    if (bytes == 0) {
      return {nullptr, to_torch(stream.device)};
    }
    const std::lock_guard lock(mutex_);
    is_used_ = true;
    if (!is_any_thread_capturing()) {
      std::erase_if(waiting_, [&](Block* block) { return try_to_reuse(block); });
    }
    const size_t size = round_up(bytes, 512);
    FreeList& list = free_lists_[{&stream, size <= kMiB}];
    const auto fitting = list.lower_bound({size, nullptr});
    Block* block = fitting != list.end() ? take(fitting->second) : new_slab(size, stream, list);
    if (block->size > size) {
      auto* rest = new Block{block->data + size, block->size - size, &stream, &list, block};
      link(rest, block->next);
      block->next = rest;
      block->size = size;
      put(rest);
    }
    return {block->data, block, &release, to_torch(stream.device)};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (auto* block = data.cast_context<Block>(&release)) {
      const std::lock_guard lock(mutex_);
      if (&from_torch(stream) != block->stream && sabotage != kNothingIsRecorded) {
        block->users.insert(&from_torch(stream));
      }
    }
  }

  // As in PyTorch, the allocator stays locked while it waits for the device.
  void emptyCache(c10::MempoolId_t) override {
    const std::lock_guard lock(mutex_);
    for (Block* block : std::exchange(waiting_, {})) {
      std::ranges::for_each(block->events, &Event::synchronize);
      try_to_reuse(block);
    }
    for (auto& [key, list] : free_lists_) {
      for (const auto& [size, block] : FreeList(list)) {
        if (block->is_whole_slab()) {
          check_capture_allows("cudaFree");
          block->stream->device.synchronize_implicitly("cudaFree");
          remove_range(*find_range(block->data));
          delete take(block);
        }
      }
    }
  }

  bool initialized() override { return is_used_; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    launch_copy(current_stream(), to, from, bytes);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}

  static DeviceAllocator& get() {
    static auto* const allocator = new DeviceAllocator;
    return *allocator;
  }

 private:
  static constexpr size_t kMiB = 1 << 20;

  struct Block;
  using FreeList = std::set<std::pair<size_t, Block*>>;

  struct Block {
    bool is_whole_slab() const { return previous == nullptr && next == nullptr; }
    bool is_large_slab() const { return is_whole_slab() && size > 20 * kMiB; }

    char* data;
    size_t size;
    Stream* stream;
    FreeList* list;
    // Its neighbours in the slab.
    Block *previous = nullptr, *next = nullptr;
    bool is_free = false;
    std::set<Stream*> users = {};
    std::vector<EventPtr> events = {};
  };

  static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

  static Block* new_slab(size_t size, Stream& stream, FreeList& list) {
    // PyTorch relaxes the capture mode for the capturing stream's own allocations.
    if (!stream.is_capturing()) {
      check_capture_allows("cudaMalloc");
    }
    stream.device.synchronize_implicitly("cudaMalloc");
    const size_t bytes = size > kMiB && size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
    const Range slab = reserve(Range::kSlab, bytes, stream.device.index);
    add_range(slab);
    return new Block{slab.start, bytes, &stream, &list};
  }

  static void link(Block* block, Block* next) {
    block->next = next;
    if (next != nullptr) {
      next->previous = block;
    }
  }

  static void put(Block* block) {
    block->is_free = true;
    block->list->emplace(block->size, block);
    block->stream->device.cached_slabs += block->is_large_slab();
  }

  static Block* take(Block* block) {
    block->is_free = false;
    block->list->erase({block->size, block});
    block->stream->device.cached_slabs -= block->is_large_slab();
    return block;
  }

  static Block* merge(Block* first, Block* second) {
    first->size += second->size;
    link(first, second->next);
    delete second;
    return first;
  }

  static void release(void* context) try {
    auto* block = static_cast<Block*>(context);
    const std::lock_guard lock(get().mutex_);
    for (Stream* user : std::exchange(block->users, {})) {
      block->events.push_back(user->record());
    }
    if (!block->events.empty() || !try_to_reuse(block)) {
      get().waiting_.push_back(block);
    }
  } catch (const Error&) {
    // After a sticky error the block is of no more use, and a deleter may not throw.
  }

  static bool try_to_reuse(Block* block) {
    std::erase_if(block->events, [](const EventPtr& event) { return event->query(); });
    if (!block->events.empty()) {
      return false;
    }
    block->stream->run_behind(
        [data = backing(block->data), size = block->size] { std::memset(data, kPoison, size); });
    if (block->previous != nullptr && block->previous->is_free) {
      block = merge(take(block->previous), block);
    }
    if (block->next != nullptr && block->next->is_free) {
      block = merge(block, take(block->next));
    }
    put(block);
    return true;
  }

  std::mutex mutex_;
  std::atomic<bool> is_used_ = false;
  // By stream, and by whether the blocks are small.
  std::map<std::pair<Stream*, bool>, FreeList> free_lists_;
  std::vector<Block*> waiting_;
};

// A freed block is poisoned and cached behind the streams that have copied a tensor which owns it.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const size_t size = std::bit_ceil(bytes);
    Block* block = take_cached(size);
    if (block == nullptr) {
      block = new_block(size);
    }
    return {block->data, block, &release, at::kCPU};
  }

  void record_stream(const c10::DataPtr& data, Stream& stream) {
    if (auto* block = data.cast_context<Block>(&release)) {
      const std::lock_guard lock(mutex_);
      block->users.insert(&stream);
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static PinnedAllocator& get() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

 private:
  struct Block {
    char* data;
    size_t size;
    std::set<Stream*> users = {};
  };

  Block* take_cached(size_t size) {
    const std::lock_guard lock(mutex_);
    const auto node = cached_.extract(size);
    return node ? node.mapped() : nullptr;
  }

  // PyTorch prefers any device that has a context to making one for the current device.
  static Device& device_for_pinning() {
    for (int index = 0; !Device::current()->has_context() && index < Device::count(); ++index) {
      if (Device::get(index).has_context()) {
        return Device::get(index);
      }
    }
    return *Device::current();
  }

  static Block* new_block(size_t size) {
    check_capture_allows("cudaHostAlloc");
    Device& device = device_for_pinning();
    device.synchronize_implicitly("cudaHostAlloc");
    auto* data = static_cast<char*>(
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    TORCH_CHECK(data != MAP_FAILED, "out of pinned memory");
    add_range({Range::kPinned, data, size, data, kHost, device.index});
    return new Block{data, size};
  }

  static void release(void* context) {
    const std::shared_ptr<Block> block(static_cast<Block*>(context), [](Block* unused) {
      std::memset(unused->data, kPoison, unused->size);
      const std::lock_guard lock(get().mutex_);
      get().cached_.emplace(unused->size, unused);
    });
    for (Stream* user : std::exchange(block->users, {})) {
      user->run_behind([block] {});
    }
  }

  // The queues take it too, so it is never held while waiting for a device.
  std::mutex mutex_;
  std::multimap<size_t, Block*> cached_;
};

}  // namespace
}  // namespace fake
