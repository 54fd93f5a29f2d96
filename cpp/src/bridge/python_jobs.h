// What the engine asks of Python when a job hangs. The pool does it, as it needs the GIL.
#pragma once

#include <bridge.h>

#include <functional>
#include <string>

#include "base/exceptions.h"
#include "work/pool.h"

namespace ucc_rs {

// It lives for ever.
struct PythonJobs {
  // Passes the stacks of Python's threads to bridge::deliver_stacks, with `reply`.
  void submit_stack_reading(size_t reply) const {
    pool::submit([this, reply] {
      std::string stacks;
      const auto error = catch_exception([&] { stacks = read_stacks(); });
      bridge::deliver_stacks(reply, error ? *error : rust::String::lossy(stacks));
    });
  }

  void submit_dump() const { pool::submit(dump_flight_recorder); }

  std::function<std::string()> read_stacks;
  std::function<void()> dump_flight_recorder;
};

}  // namespace ucc_rs
