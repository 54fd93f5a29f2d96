#!/bin/sh
# Runs one test binary under valgrind, as cargo's runner. Any invalid access or lost block fails it.
#
# Valgrind runs one thread at a time, so ranks that wait for each other need fair scheduling. It
# hides AVX-512 from the tests, which then cover the narrower kernels only. The simulations of
# 1,024 ranks and of callbacks are too slow for it, and libucc's tests run in child processes. It
# cannot flush denormals.
export FUZZ_CASES="${FUZZ_CASES:-200}" MOST_CASES="${MOST_CASES:-4}"
exec valgrind --quiet --error-exitcode=1 --fair-sched=yes \
    --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite "$@" \
    --skip at_1024_ranks --skip order:: --skip libucc:: --skip flushes_denormals
