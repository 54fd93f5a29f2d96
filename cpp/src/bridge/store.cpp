#include "bridge/store.h"

#include <pthread.h>

#include <future>
#include <optional>
#include <thread>

#include "base/interpreter.h"

namespace ucc_rs {
namespace {

// A call gets this long even if the group's time is up, as the error's details come from the store.
constexpr std::chrono::milliseconds kMinReplyTime{1000};

std::chrono::milliseconds since(std::chrono::steady_clock::time_point then) {
  return std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - then);
}

}  // namespace

void InterruptibleStore::call(std::function<void(c10d::Store&)> request) {
  if (!is_stuck_) {
    std::packaged_task<void()> task([store = store_, request] {
      pthread_setname_np(pthread_self(), "ucc_rs-store");
      request(*store);
    });
    auto reply = task.get_future();
    std::thread thread;
    try {
      thread = std::thread(std::move(task));
    } catch (const std::system_error&) {
      // With no thread to be had, the other ranks must still hear from this one.
      return request(*store_);
    }
    const auto asked = std::chrono::steady_clock::now();
    while (!is_stuck_) {
      if (reply.wait_for(kWaitSlice) == std::future_status::ready) {
        thread.join();
        return reply.get();
      }
      is_stuck_ = is_interrupted() || (since(began_) >= timeout_ && since(asked) >= kMinReplyTime);
    }
    thread.detach();
  }
  throw std::runtime_error(c10::str("it did not answer within the group's timeout of ",
                                    timeout_.count(), " ms, so its host is stopped or cut off"));
}

void InterruptibleStore::write(const rust::String& key, const rust::Vec<uint8_t>& value,
                               bool appends) {
  const std::vector<uint8_t> bytes(value.data(), value.data() + value.size());
  call([key = std::string(key), bytes, appends](c10d::Store& store) {
    appends ? store.append(key, bytes) : store.set(key, bytes);
  });
}

bool InterruptibleStore::get(const rust::String& key, rust::Vec<uint8_t>& value) {
  const auto bytes = std::make_shared<std::optional<std::vector<uint8_t>>>();
  call([key = std::string(key), bytes](c10d::Store& store) {
    // get() alone would wait for the key.
    if (store.check({key})) {
      *bytes = store.get(key);
    }
  });
  if (*bytes) {
    std::copy((*bytes)->begin(), (*bytes)->end(), std::back_inserter(value));
  }
  return bytes->has_value();
}

}  // namespace ucc_rs
