#include "backend/openmp.h"

#include <pthread.h>
#include <signal.h>
#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace ucc_rs {
namespace {

// OpenMP keeps a team of threads for each thread that has run a parallel region.
void* keep_idle_team(void* /*unused*/) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "ucc_rs-openmp");
  torch_parallel_for(0, 2, /*grain_size=*/1, [](int64_t, int64_t, void*) {}, nullptr);
  while (true) {
    pause();
  }
}

}  // namespace

void stop_openmp_spinning(size_t threads, size_t cpus) {
  static std::atomic<bool> is_done = false;
  if (is_done.exchange(true) || std::getenv("OMP_WAIT_POLICY") || std::getenv("GOMP_SPINCOUNT")) {
    return;
  }
  for (size_t counted = threads; threads > 1 && counted <= cpus; counted += threads - 1) {
    pthread_t thread;
    if (pthread_create(&thread, nullptr, keep_idle_team, nullptr) == 0) {
      pthread_detach(thread);
    }
  }
}

}  // namespace ucc_rs
