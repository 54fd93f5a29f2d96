// Keeps OpenMP's idle threads from spinning on cores that other ranks need.
#pragma once

#include <cstddef>

namespace ucc_rs {

// After each parallel operation, GNU OpenMP's threads spin for milliseconds. A peer that needs one
// of their cores then waits for a whole time slice, and so does every call. The library spins only
// briefly once it has more threads than the process has CPUs, but it cannot see the other ranks'.
// So this gives it enough threads that sleep for good. It does so once, and not if the user has
// said how OpenMP should wait.
void stop_openmp_spinning(size_t threads, size_t cpus);

}  // namespace ucc_rs
