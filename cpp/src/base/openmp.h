// What the backend has to do about PyTorch's OpenMP threads.
#pragma once

#include <cstddef>

namespace ucc_rs {

// After each parallel operation, GNU OpenMP's threads spin for milliseconds. A peer that needs one
// of their cores then waits for a whole time slice, and so does every call. The library spins only
// briefly once it has more threads than the process has CPUs, but it cannot see the other ranks'.
// So this gives it enough threads that sleep for good. It does so once, and not if the user has
// said how OpenMP should wait.
void stop_openmp_spinning(size_t threads, size_t cpus);
bool is_openmp_spinning_settled();

// This thread has run a parallel region for us. A child that it forks would wait for that region's
// threads in its first own one, so from now on they are ended before each of its forks.
void end_openmp_team_before_forks();

}  // namespace ucc_rs
