#include "base/interpreter.h"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <thread>

namespace ucc_rs {
namespace {

std::atomic<std::thread::id> exiting_thread;

}  // namespace

bool has_interpreter() {
  return true;
}

bool holds_gil() {
  return Py_IsInitialized() && PyGILState_Check();
}

void cycle_gil() {
  if (Py_IsInitialized()) {
    const pybind11::gil_scoped_acquire gil;
  }
}

bool has_uncaught_exception() {
  const PyObject* value = PySys_GetObject("last_value");
  return value != nullptr && value != Py_None;
}

void check_signals() {
  if (syscall(SYS_gettid) != getpid() || !Py_IsInitialized()) {
    return;
  }
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw pybind11::error_already_set();
  }
}

void note_exit() {
  exiting_thread = std::this_thread::get_id();
}

void hang_if_exiting() {
  const std::thread::id exiting = exiting_thread;
  while (exiting != std::thread::id() && exiting != std::this_thread::get_id()) {
    pause();
  }
}

WithoutGil::WithoutGil() : thread_state_(holds_gil() ? PyEval_SaveThread() : nullptr) {}

// Python ends a daemon thread that asks for the GIL during exit by unwinding its stack.
WithoutGil::~WithoutGil() noexcept(false) {
  if (thread_state_ != nullptr) {
    PyEval_RestoreThread(static_cast<PyThreadState*>(thread_state_));
  }
}

}  // namespace ucc_rs
