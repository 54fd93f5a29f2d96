// base/interpreter.h for a program with no Python.
#include "base/interpreter.h"

namespace ucc_rs {

bool has_interpreter() {
  return false;
}

bool holds_gil() {
  return false;
}

bool has_uncaught_exception() {
  return false;
}

void cycle_gil() {}
void check_signals() {}
void note_exit() {}
void hang_if_exiting() {}

WithoutGil::WithoutGil() : thread_state_(nullptr) {}
WithoutGil::~WithoutGil() noexcept(false) {}

}  // namespace ucc_rs
