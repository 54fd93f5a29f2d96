// The fake GPU as PyTorch's PrivateUse1 device: streams, events and allocators that behave as
// CUDA's do. It includes its kernels, because PyTorch's headers take long to parse.
#include <ATen/ATen.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <map>
#include <set>
#include <thread>

#include "runtime.h"

namespace fake {
namespace {

constexpr auto kType = c10::kPrivateUse1;
const c10::Device kDevice(kType, 0);
constexpr int kPoison = 0xdb;
// The pool's streams of high priority, which only ucc_rs asks for.
constexpr int64_t kFirstUrgent = kStreams / 2;

// Each has the effect of taking one kind of call out of the shim.
enum Sabotage { kNone, kUrgentStreamsNeverWait, kOtherStreamsNeverWait, kNothingIsRecorded };
std::atomic<int> sabotage = kNone;

thread_local int64_t current_id = 0;

Stream& current_stream() {
  return Stream::get(current_id);
}

// A freed block is poisoned on its stream, and is that stream's again at once. If other streams
// were recorded, both wait until those have got to where they were then.
class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, kDevice};
    }
    const std::lock_guard lock(mutex_);
    std::erase_if(waiting_, [&](Block* block) { return try_to_reuse(block); });
    const size_t size = std::bit_ceil(bytes);
    auto& spare = spare_[{current_id, size}];
    if (spare.empty()) {
      spare.push_back(new Block{reserve(size), size, current_id, {}, {}});
    }
    Block* block = spare.back();
    spare.pop_back();
    is_used_ = true;
    return {block->data, block, &release, kDevice};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    auto* block = data.cast_context<Block>(&release);
    const std::lock_guard lock(mutex_);
    if (block != nullptr && stream.id() != block->stream && sabotage != kNothingIsRecorded) {
      block->users.insert(stream.id());
    }
  }

  bool initialized() override { return is_used_; }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not needed"); }
  void emptyCache(c10::MempoolId_t) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}

  static DeviceAllocator& get() {
    static auto* const allocator = new DeviceAllocator;
    return *allocator;
  }

 private:
  struct Block {
    void* data;
    size_t size;
    int64_t stream;
    std::set<int64_t> users;
    std::vector<EventPtr> events;
  };

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    const std::lock_guard lock(get().mutex_);
    for (const int64_t user : std::exchange(block->users, {})) {
      block->events.push_back(Stream::get(user).record());
    }
    if (!get().try_to_reuse(block)) {
      get().waiting_.push_back(block);
    }
  }

  bool try_to_reuse(Block* block) {
    std::erase_if(block->events, [](const EventPtr& event) { return event->has_happened(); });
    if (block->events.empty()) {
      Stream::get(block->stream).launch([=] {
        std::memset(backing(block->data), kPoison, block->size);
      });
      spare_[{block->stream, block->size}].push_back(block);
    }
    return block->events.empty();
  }

  std::mutex mutex_;
  std::atomic<bool> is_used_ = false;
  std::map<std::pair<int64_t, size_t>, std::vector<Block*>> spare_;
  std::vector<Block*> waiting_;
};

// A freed block is unmapped behind the streams that have copied a tensor which owns it.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const size_t size = std::max<size_t>(bytes, 1);
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const std::lock_guard lock(mutex_);
    blocks_[static_cast<char*>(data)].size = size;
    return {data, data, &release, at::kCPU};
  }

  bool holds(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto after = blocks_.upper_bound(static_cast<const char*>(address));
    return after != blocks_.begin() &&
           address < std::prev(after)->first + std::prev(after)->second.size;
  }

  void note_copy(const at::Tensor& tensor) {
    if (const char* data = tensor.storage().data_ptr().cast_context<char>(&release)) {
      const std::lock_guard lock(mutex_);
      blocks_[data].users.insert(current_id);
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
    size_t size;
    std::set<int64_t> users;
  };

  static void release(void* data) {
    const std::lock_guard lock(get().mutex_);
    const Block block = get().blocks_.extract(static_cast<char*>(data)).mapped();
    const std::shared_ptr<void> mapping(data, [size = block.size](void* at) { munmap(at, size); });
    for (const int64_t user : block.users) {
      Stream::get(user).launch([mapping] {});
    }
  }

  std::mutex mutex_;
  std::map<const char*, Block> blocks_;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(int64_t id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
  static EventPtr& event(void* handle) { return *static_cast<EventPtr*>(handle); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return stream(current_id); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return getStreamFromGlobalPool(device, false);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool is_urgent) const override {
    static std::atomic<int64_t> taken[2];
    return stream((is_urgent ? kFirstUrgent : 1) + taken[is_urgent]++ % 8);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_id, next.id()));
  }
  void* getStreamNativeHandle(c10::Stream on) const override { return &Stream::get(on.id()); }
  void synchronizeStream(const c10::Stream& on) const override {
    Stream::get(on.id()).synchronize();
  }
  void synchronizeDevice(c10::DeviceIndex) const override { Stream::synchronize_all(); }

  void record(void** handle, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*handle == nullptr) {
      *handle = new EventPtr;
    }
    event(*handle) = Stream::get(on.id()).record();
  }
  void block(void* handle, const c10::Stream& on) const override {
    const bool is_urgent = on.id() >= kFirstUrgent;
    if (handle != nullptr &&
        sabotage != (is_urgent ? kUrgentStreamsNeverWait : kOtherStreamsNeverWait)) {
      Stream::get(on.id()).launch([awaited = event(handle)] { awaited->await(); });
    }
  }
  bool queryEvent(void* handle) const override {
    return handle == nullptr || event(handle)->has_happened();
  }
  void synchronizeEvent(void* handle) const override {
    if (handle != nullptr) {
      event(handle)->await();
    }
  }
  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override {
    delete static_cast<EventPtr*>(handle);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& on) const override {
    DeviceAllocator::get().recordStream(data, on);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::get().holds(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

[[maybe_unused]] const bool is_registered = [] {
  c10::SetAllocator(kType, &DeviceAllocator::get());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace
}  // namespace fake

#include "kernels.h"

// Keeps the current stream busy.
extern "C" void fake_stall(int milliseconds) {
  fake::current_stream().launch(
      [=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}

extern "C" void fake_capture(bool is_capturing) {
  fake::current_stream().is_capturing = is_capturing;
}

extern "C" void fake_sabotage(int kind) {
  fake::sabotage = kind;
}

// How many operations other than copies have been launched.
extern "C" size_t fake_kernels() {
  return fake::kernels;
}
