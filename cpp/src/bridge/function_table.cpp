// Gives Rust the methods that rust/bridge/src/shim_methods.rs lists. The Rust library is loaded
// first, so it cannot link to them.
#include "base/exceptions.h"
#include "base/interpreter.h"
#include "bridge/blocking_caller.h"
#include "bridge/python_jobs.h"
#include "bridge/store.h"
#include "work/call.h"

namespace ucc_rs::function_table {

// The generated signatures spell types as Rust does.
using bridge::DType, bridge::Failure, bridge::ReduceOp, bridge::Span, bridge::Step;
using rust::i32, rust::String, rust::u64, rust::u8, rust::usize, rust::Vec;

template <typename Signature, auto method>
struct Entry;

// Calls `method` by the convention that rust/bridge/src/function_table.rs states.
template <typename Result, typename Class, typename... Args, auto method>
struct Entry<Result(Class&, Args...), method> {
  static_assert(std::is_convertible_v<decltype(method), Result (Class::*)(Args...)> ||
                    std::is_convertible_v<decltype(method), Result (Class::*)(Args...) const>,
                "this method differs from its declaration in rust/bridge/src/shim_methods.rs");

  static bool call(Class& self, Result* result, String& error, Args... args) noexcept {
    auto thrown = catch_exception([&] {
      if constexpr (std::is_void_v<Result>) {
        (self.*method)(args...);
      } else {
        new (result) Result((self.*method)(args...));
      }
    });
    if (thrown) {
      error = std::move(*thrown);
    }
    return !thrown;
  }
};

#define UCC_RS_ENTRY(method, ...) reinterpret_cast<void*>(&Entry<__VA_ARGS__, &method>::call),

// Runs when the library is loaded.
[[gnu::constructor]] static void install() {
  static void* const entries[] = {UCC_RS_SHIM_METHODS(UCC_RS_ENTRY)};
  bridge::set_function_table(reinterpret_cast<size_t>(entries), has_interpreter());
}

}  // namespace ucc_rs::function_table
