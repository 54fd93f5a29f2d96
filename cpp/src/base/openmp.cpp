#include "base/openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <utility>

namespace ucc_rs {
namespace {

std::atomic<bool> is_settled = false;
thread_local bool has_team = false;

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

bool is_openmp_spinning_settled() {
  return is_settled.load(std::memory_order_relaxed);
}

void end_openmp_team_before_forks() {
  // The shim is not linked against OpenMP, since PyTorch may bring any or none.
  static const auto pause_all =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  const auto before_fork = [] {
    constexpr int kPauseSoft = 1;
    if (std::exchange(has_team, false) && pause_all != nullptr) {
      pause_all(kPauseSoft);
    }
  };
  [[maybe_unused]] static const int registered = pthread_atfork(before_fork, nullptr, nullptr);
  has_team = true;
}

void stop_openmp_spinning(size_t threads, size_t cpus) {
  if (is_settled.exchange(true) || std::getenv("OMP_WAIT_POLICY") ||
      std::getenv("GOMP_SPINCOUNT")) {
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
