// The GIL, Ctrl-C and the interpreter's exit, for code that blocks.
#pragma once

#include <chrono>
#include <exception>

namespace ucc_rs {

// How long a wait runs between two checks for Ctrl-C.
constexpr std::chrono::milliseconds kWaitSlice{100};

// False in the library for C++ programs, where all that follows does nothing.
bool has_interpreter();

bool holds_gil();

// Takes the GIL and releases it, so that threads that were waiting for it get to run.
void cycle_gil();

// Whether the interpreter has printed a traceback. The caller holds the GIL.
bool has_uncaught_exception();

// Runs Python's signal handlers, and throws what they raise. Does nothing off the main thread.
void check_signals();

// Keeps what a signal handler has raised while Rust is on the stack.
class Interruption {
 public:
  // Runs Python's signal handlers, and tells whether one has raised, now or before.
  bool check() noexcept {
    try {
      if (!raised_) {
        check_signals();
      }
    } catch (...) {
      raised_ = std::current_exception();
    }
    return raised_ != nullptr;
  }

  // To be thrown once Rust has returned.
  const std::exception_ptr& raised() const { return raised_; }

 private:
  std::exception_ptr raised_ = nullptr;
};

// The calling thread is about to finalize the interpreter.
void note_exit();

// After note_exit(), this never returns on another thread. Python would end a daemon thread as it
// takes the GIL again, by unwinding through PyTorch's destructors, which aborts the process.
void hang_if_exiting();

// Releases the GIL for its lifetime, if this thread holds it.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil() noexcept(false);
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  void* thread_state_;
};

}  // namespace ucc_rs
