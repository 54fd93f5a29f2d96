// The entry point of the library for C++ programs.
#include <ucc_rs/backend.h>

#include <cstdlib>
#include <mutex>

#include "backend/backend.h"
#include "backend/lazy_views.h"

namespace ucc_rs {

c10::intrusive_ptr<c10d::Backend> create_backend(c10::intrusive_ptr<c10d::Store> store, int rank,
                                                 int size, std::chrono::milliseconds timeout) {
  static std::once_flag started;
  std::call_once(started, [] {
    let_lazy_views_through();
    std::atexit(Backend::finalize);
  });
  auto options = c10::make_intrusive<GroupOptions>();
  options->timeout = timeout;
  options->group_name = kStandaloneName;
  options->is_standalone = true;
  return make_backend({std::move(store), rank, size}, std::move(options));
}

}  // namespace ucc_rs
