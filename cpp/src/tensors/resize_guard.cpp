#include "tensors/resize_guard.h"

#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <mutex>

namespace ucc_rs {
namespace {

// Several calls may hold one storage. The last to end gives it its flag back.
struct HeldStorages {
  struct Entry {
    size_t calls;
    bool was_resizable;
  };

  static HeldStorages& get() {
    static auto* const storages = [] {
      const auto unlock = [] { get().mutex.unlock(); };
      auto* created = new HeldStorages;
      pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
      return created;
    }();
    return *storages;
  }

  std::mutex mutex;
  ska::flat_hash_map<c10::StorageImpl*, Entry> entries;
};

}  // namespace

void ResizeGuard::hold(at::TensorList tensors) {
  HeldStorages& all = HeldStorages::get();
  const std::lock_guard lock(all.mutex);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.has_storage() && tensor.numel() > 0) {
      c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
      ++all.entries.emplace(storage, HeldStorages::Entry{0, storage->resizable()})
            .first->second.calls;
      held_.push_back({storage, storage->data()});
      storage->set_resizable(false);
    }
  }
}

bool ResizeGuard::release() noexcept {
  if (held_.empty()) {
    return true;
  }
  HeldStorages& all = HeldStorages::get();
  const std::lock_guard lock(all.mutex);
  bool are_in_place = true;
  for (const auto& [storage, data] : held_) {
    const bool is_in_place = storage->data() == data;
    are_in_place &= is_in_place;
    const auto entry = all.entries.find(storage);
    if (--entry->second.calls == 0) {
      // A storage that was given other memory has that memory's flag.
      if (entry->second.was_resizable && is_in_place) {
        storage->set_resizable(true);
      }
      all.entries.erase(entry);
    }
  }
  held_.clear();
  return are_in_place;
}

}  // namespace ucc_rs
