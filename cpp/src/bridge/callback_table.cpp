#include "bridge/callback_table.h"

#include <algorithm>

#include "base/attempt.h"
#include "bridge/device_callbacks.h"
#include "bridge/store_caller.h"
#include "work/call.h"
#include "work/future_callback.h"

namespace ucc_rs {
namespace {

// Mirrors `Table` in rust/bridge/src/callbacks.rs, field for field. A callback that takes `error`
// returns false after filling it in.
struct CallbackTable {
  bool (*store_set)(StoreCaller&, const rust::String& key, const rust::Vec<uint8_t>& value,
                    rust::String& error) noexcept;
  bool (*store_append)(StoreCaller&, const rust::String& key, const rust::Vec<uint8_t>& value,
                       rust::String& error) noexcept;
  bool (*store_get)(StoreCaller&, const rust::String& key, bool& found, rust::Vec<uint8_t>& value,
                    rust::String& error) noexcept;
  bool (*interrupted)(StoreCaller&) noexcept;
  bool (*next_step)(Call&, bridge::Step& step, rust::String& error) noexcept;
  bool (*finish)(Call&, rust::String& error) noexcept;
  void (*end)(Call&, const bridge::Status& status) noexcept;
  bool (*start)(Call&, rust::String& error) noexcept;
  Queue* (*stream)(Call&) noexcept;
  bool (*has_long_work)(Call&) noexcept;
  void (*start_callback)(FutureCallback&) noexcept;
  const StreamTable* streams;
};

std::vector<uint8_t> to_bytes(const rust::Vec<uint8_t>& value) {
  return {value.data(), value.data() + value.size()};
}

constexpr CallbackTable kCallbacks{
    .store_set =
        [](StoreCaller& caller, const rust::String& key, const rust::Vec<uint8_t>& value,
           rust::String& error) noexcept {
          return attempt(error, [&] {
            caller.call([key = std::string(key), value = to_bytes(value)](c10d::Store& store) {
              store.set(key, value);
            });
          });
        },
    .store_append =
        [](StoreCaller& caller, const rust::String& key, const rust::Vec<uint8_t>& value,
           rust::String& error) noexcept {
          return attempt(error, [&] {
            caller.call([key = std::string(key), value = to_bytes(value)](c10d::Store& store) {
              store.append(key, value);
            });
          });
        },
    .store_get =
        [](StoreCaller& caller, const rust::String& key, bool& found, rust::Vec<uint8_t>& value,
           rust::String& error) noexcept {
          return attempt(error, [&] {
            const auto bytes = std::make_shared<std::optional<std::vector<uint8_t>>>();
            caller.call([key = std::string(key), bytes](c10d::Store& store) {
              // get() alone would wait for the key.
              if (store.check({key})) {
                *bytes = store.get(key);
              }
            });
            found = bytes->has_value();
            if (found) {
              std::copy((*bytes)->begin(), (*bytes)->end(), std::back_inserter(value));
            }
          });
        },
    .interrupted = [](StoreCaller& caller) noexcept { return caller.is_interrupted(); },
    .next_step =
        [](Call& call, bridge::Step& step, rust::String& error) noexcept {
          return attempt(error, [&] {
            const auto guard = call.plan().enter_queue();
            step = call.plan().next_step();
          });
        },
    .finish =
        [](Call& call, rust::String& error) noexcept {
          return attempt(error, [&] {
            const auto guard = call.plan().enter_queue();
            call.plan().finish();
          });
        },
    .end = [](Call& call, const bridge::Status& status) noexcept { call.end(status); },
    .start =
        [](Call& call, rust::String& error) noexcept {
          return attempt(error, [&] {
            const auto guard = call.plan().enter_queue();
            call.plan().start();
          });
        },
    .stream = [](Call& call) noexcept -> Queue* {
      const StreamOrder* order = call.plan().order();
      return order != nullptr ? QueuePtr(order->queue()).release() : nullptr;
    },
    .has_long_work = [](Call& call) noexcept { return call.plan().has_long_work(); },
    .start_callback = [](FutureCallback& callback) noexcept { callback.start(); },
    .streams = &kStreamCallbacks,
};

}  // namespace

size_t callback_table() {
  return reinterpret_cast<size_t>(&kCallbacks);
}

}  // namespace ucc_rs
