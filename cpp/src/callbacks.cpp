#include "callbacks.h"

#include "call.h"
#include "interpreter.h"

namespace ucc_rs {
namespace {

// Mirrors `Table` in rust/bridge/src/callbacks.rs, field for field. A callback that takes `error`
// returns false after filling it in.
struct CallbackTable {
  bool (*store_set)(Rendezvous&, const rust::String& key, const rust::Vec<uint8_t>& value,
                    rust::String& error) noexcept;
  bool (*store_append)(Rendezvous&, const rust::String& key, const rust::Vec<uint8_t>& value,
                       rust::String& error) noexcept;
  bool (*store_get)(Rendezvous&, const rust::String& key, bool& found, rust::Vec<uint8_t>& value,
                    rust::String& error) noexcept;
  bool (*interrupted)(Rendezvous&) noexcept;
  bool (*next_step)(Call&, bridge::Step& step, rust::String& error) noexcept;
  bool (*finish)(Call&, rust::String& error) noexcept;
  void (*end)(Call&, const bridge::Status& status) noexcept;
};

template <typename Body>
bool attempt(rust::String& error, const Body& body) noexcept {
  try {
    body();
    return true;
  } catch (const c10::Error& thrown) {
    error = rust::String::lossy(thrown.what_without_backtrace());
  } catch (const std::exception& thrown) {
    error = rust::String::lossy(thrown.what());
  } catch (...) {
    error = "an unknown C++ exception was thrown";
  }
  return false;
}

std::vector<uint8_t> to_bytes(const rust::Vec<uint8_t>& value) {
  return {value.data(), value.data() + value.size()};
}

constexpr CallbackTable kCallbacks{
    .store_set =
        [](Rendezvous& rendezvous, const rust::String& key, const rust::Vec<uint8_t>& value,
           rust::String& error) noexcept {
          return attempt(error, [&] { rendezvous.store.set(std::string(key), to_bytes(value)); });
        },
    .store_append =
        [](Rendezvous& rendezvous, const rust::String& key, const rust::Vec<uint8_t>& value,
           rust::String& error) noexcept {
          return attempt(error,
                         [&] { rendezvous.store.append(std::string(key), to_bytes(value)); });
        },
    .store_get =
        [](Rendezvous& rendezvous, const rust::String& key, bool& found, rust::Vec<uint8_t>& value,
           rust::String& error) noexcept {
          return attempt(error, [&] {
            // get() alone would wait for the key.
            found = rendezvous.store.check({std::string(key)});
            if (found) {
              for (const uint8_t byte : rendezvous.store.get(std::string(key))) {
                value.push_back(byte);
              }
            }
          });
        },
    .interrupted =
        [](Rendezvous& rendezvous) noexcept {
          try {
            check_signals();
          } catch (...) {
            rendezvous.interruption = std::current_exception();
          }
          return rendezvous.interruption != nullptr;
        },
    .next_step =
        [](Call& call, bridge::Step& step, rust::String& error) noexcept {
          return attempt(error, [&] { step = call.plan().next_step(); });
        },
    .finish =
        [](Call& call, rust::String& error) noexcept {
          return attempt(error, [&] { call.plan().finish(); });
        },
    .end = [](Call& call, const bridge::Status& status) noexcept { call.end(status); },
};

}  // namespace

size_t callback_table() {
  return reinterpret_cast<size_t>(&kCallbacks);
}

}  // namespace ucc_rs
