// The memory that the fake devices can reach, and copies within it. The CPU cannot touch a device
// address unless FAKE_UNIFIED_MEMORY is set.
#pragma once

#include <optional>

#include "runtime.h"

namespace fake {

constexpr int kHost = -1;

struct Range {
  enum Kind {
    kSlab,        // From PyTorch's device allocator.
    kAllocated,   // From cuMemAlloc.
    kImported,    // From cuIpcOpenMemHandle.
    kPinned,      // From PyTorch's pinned allocator. Host and device use one address.
    kRegistered,  // The host's address of what cuMemHostRegister was given.
    kMapped,      // The device's address of the same.
  } kind;
  char* start;
  size_t bytes;
  // Where the queues reach `start`.
  char* backing;
  // The device that holds the memory, and the one in whose context it is mapped.
  int location = kHost, context = kHost;
};

// New device addresses, which are never given out again.
Range reserve(Range::Kind kind, size_t bytes, int device);
// Fails if the range overlaps another.
bool add_range(const Range& range);
// Device memory is unmapped too.
void remove_range(const Range& range);
// The range that holds all of these bytes.
std::optional<Range> find_range(const void* address, size_t bytes = 1);
bool is_pinned(const void* address);
// Where the queues reach an address. One of pageable memory stays as it is.
char* backing(const void* address);

// In bytes a second. Zero is no delay.
void set_copy_rates(double within_device, double between_devices, double with_host);
// Counts the bytes of a copy, and gives the time that it takes.
Clock::duration account_for_copy(const void* to, const void* from, size_t bytes);
void launch_copy(Stream& stream, void* to, const void* from, size_t bytes);

}  // namespace fake
