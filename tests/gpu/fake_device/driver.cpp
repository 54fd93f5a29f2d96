// A stand-in for libcuda.so.1, compiled against NVIDIA's header. It has only what ucc_rs calls, and
// refuses what the real driver would. harness/fake_gpu.py lists the switches that break it.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <utility>

#include "memory.h"

namespace {

using fake::Device;
using fake::Range;

static_assert(+fake::kIllegalAddress == +CUDA_ERROR_ILLEGAL_ADDRESS &&
              +fake::kUnsafeDuringCapture == +CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED &&
              +fake::kThreadLocal == +CU_STREAM_CAPTURE_MODE_THREAD_LOCAL &&
              +fake::kRelaxed == +CU_STREAM_CAPTURE_MODE_RELAXED);

// Lower numbers are higher priorities. This is an H100's range.
constexpr int kLeastPriority = 0, kGreatestPriority = -5;

struct Handle {
  pid_t process;
  int file;
  int device;
  size_t bytes;
  const void* address;  // The exporter's, which tells allocations apart when `file` is reused.
};

// An allocation, an import or a registration.
struct Holding {
  Range range;
  Handle handle{};
  // An importer holds a shared lock on it, which ends with the importer's process.
  int file = -1;
  int references = 1;
  // A registration as the device sees it.
  Range mapped{};
};

std::mutex mutex;
auto& holdings = *new std::map<const void*, Holding>;
thread_local Device* current = nullptr;

#define REQUIRE(condition, error) \
  if (!(condition)) {             \
    return CUDA_ERROR_##error;    \
  }

template <typename Body>
CUresult in_context(Body body) {
  REQUIRE(current != nullptr, INVALID_CONTEXT);
  try {
    return body();
  } catch (const fake::Error& error) {
    return static_cast<CUresult>(error.status);
  }
}

fake::Stream& stream_of(CUstream handle) {
  return handle != nullptr ? *reinterpret_cast<fake::Stream*>(handle) : current->stream(0);
}

template <typename Body>
CUresult on_stream(CUstream handle, Body body) {
  return in_context([&] {
    REQUIRE(&stream_of(handle).device == current, INVALID_HANDLE);
    return body(stream_of(handle));
  });
}

// For the calls that change the context's address space.
template <typename Body>
CUresult when_idle(const char* call, Body body) {
  return in_context([&] {
    fake::check_capture_allows(call);
    current->synchronize_implicitly(call);
    const std::lock_guard lock(mutex);
    return body();
  });
}

char* pointer(CUdeviceptr address) {
  return reinterpret_cast<char*>(address);
}

bool is_reachable(CUdeviceptr address, size_t bytes) {
  const auto range = fake::find_range(pointer(address), bytes);
  return range && (range->kind != Range::kImported || range->context == current->index);
}

// Unlike a copy, a stream's memory operation needs the device's address of registered memory.
std::atomic<uint32_t>* word_at(CUdeviceptr address) {
  const bool is_valid = address % 4 == 0 && is_reachable(address, 4) &&
                        fake::find_range(pointer(address))->kind != Range::kRegistered;
  return is_valid ? reinterpret_cast<std::atomic<uint32_t>*>(fake::backing(pointer(address)))
                  : nullptr;
}

// A process that is killed loses a lock of this kind before its peers see its sockets close.
bool try_lock(int file, short kind) {
  struct flock whole = {};
  whole.l_type = kind;
  return fcntl(file, F_SETLK, &whole) == 0;
}

Holding* find_holding(const void* start, Range::Kind kind) {
  const auto found = holdings.find(start);
  return found != holdings.end() && found->second.range.kind == kind ? &found->second : nullptr;
}

CUresult map(CUdeviceptr* address, const Holding& holding) {
  const Range& range = holding.range;
  REQUIRE(mmap(range.backing, range.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
               holding.file, 0) != MAP_FAILED,
          MAP_FAILED);
  fake::add_range(range);
  holdings[range.start] = holding;
  *address = reinterpret_cast<CUdeviceptr>(range.start);
  return CUDA_SUCCESS;
}

CUresult release(Holding holding) {
  fake::remove_range(holding.range);
  if (holding.range.kind == Range::kRegistered) {
    fake::remove_range(holding.mapped);
  } else {
    close(holding.file);
  }
  holdings.erase(holding.range.start);
  return CUDA_SUCCESS;
}

}  // namespace

// How many allocations, imports and registrations have not been given back.
extern "C" size_t fake_driver_holdings() {
  const std::lock_guard lock(mutex);
  return holdings.size();
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(known) \
  case known: *name = #known; return CUDA_SUCCESS
  switch (error) {
    NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_MAP_FAILED);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, NOT_SUPPORTED);
  const auto range = fake::find_range(pointer(address));
  REQUIRE(range, INVALID_VALUE);
  *static_cast<int*>(data) = range->context;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE(ordinal >= 0 && ordinal < Device::count(), INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  REQUIRE(device >= 0 && device < Device::count(), INVALID_DEVICE);
  Device::get(device).create_context();
  *context = reinterpret_cast<CUcontext>(&Device::get(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(current);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = reinterpret_cast<Device*>(context);
  fake::fake_counters.bindings += context != nullptr;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
  const auto before = fake::exchange_capture_mode(static_cast<fake::CaptureMode>(*mode));
  *mode = static_cast<CUstreamCaptureMode>(before);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  REQUIRE(current != nullptr, INVALID_CONTEXT);
  for (const auto& [to, value] :
       {std::pair(least, kLeastPriority), {greatest, kGreatestPriority}}) {
    if (to != nullptr) {
      *to = value;
    }
  }
  return CUDA_SUCCESS;
}

// Without the flag, a real stream would wait for all work on the default one.
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return in_context([&] {
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, NOT_SUPPORTED);
    const auto lock = current->lock();
    *stream = reinterpret_cast<CUstream>(new fake::Stream(*current));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return when_idle("cuMemAlloc", [&] {
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(!fake::has_fault("full_cache") || current->cached_slabs == 0, OUT_OF_MEMORY);
    const int file = memfd_create("fake GPU", MFD_CLOEXEC);
    REQUIRE(file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0, OUT_OF_MEMORY);
    const Range range = fake::reserve(Range::kAllocated, bytes, current->index);
    return map(address, {range, {getpid(), file, current->index, bytes, range.start}, file});
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return when_idle("cuMemFree", [&] {
    const Holding* holding = find_holding(pointer(address), Range::kAllocated);
    REQUIRE(holding != nullptr, INVALID_VALUE);
    if (!try_lock(holding->file, F_WRLCK)) {
      // Really undefined. It is printed too, since callers tend to ignore a failure to free.
      const char* what = "cuMemFree of memory that a peer has open";
      std::fprintf(stderr, "fake device error: %s\n", what);
      current->fail(what);
    }
    return release(*holding);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  REQUIRE(current != nullptr, INVALID_CONTEXT);
  const std::lock_guard lock(mutex);
  const Holding* holding = find_holding(pointer(address), Range::kAllocated);
  REQUIRE(holding != nullptr && holding->range.context == current->index, INVALID_VALUE);
  std::memcpy(handle->reserved, &holding->handle, sizeof(Handle));
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle opaque, unsigned flags) {
  Handle handle{};
  std::memcpy(&handle, opaque.reserved, sizeof handle);
  return when_idle("cuIpcOpenMemHandle", [&] {
    REQUIRE(handle.process != getpid(), INVALID_CONTEXT);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    REQUIRE(!fake::has_fault("refuse"), MAP_FAILED);
    REQUIRE(handle.device == current->index || !fake::has_fault("no_peer_access"),
            PEER_ACCESS_UNSUPPORTED);
    for (auto& [start, held] : holdings) {
      if (held.handle.process == handle.process && held.handle.address == handle.address &&
          held.range.context == current->index) {
        ++held.references;
        *address = reinterpret_cast<CUdeviceptr>(start);
        return CUDA_SUCCESS;
      }
    }
    const auto path =
        "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    REQUIRE(file >= 0 && try_lock(file, F_RDLCK), MAP_FAILED);
    Range range = fake::reserve(Range::kImported, handle.bytes, current->index);
    range.location = handle.device;
    return map(address, {range, handle, file});
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return when_idle("cuIpcCloseMemHandle", [&] {
    Holding* holding = find_holding(pointer(address), Range::kImported);
    REQUIRE(holding != nullptr && holding->range.context == current->index, INVALID_VALUE);
    return --holding->references == 0 ? release(*holding) : CUDA_SUCCESS;
  });
}

CUresult cuMemHostRegister(void* address, size_t bytes, unsigned flags) {
  return when_idle("cuMemHostRegister", [&] {
    REQUIRE(bytes > 0 && (flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0, INVALID_VALUE);
    auto* start = static_cast<char*>(address);
    Holding holding{{Range::kRegistered, start, bytes, start, fake::kHost, current->index}};
    REQUIRE(fake::add_range(holding.range), HOST_MEMORY_ALREADY_REGISTERED);
    holding.mapped = holding.range;
    holding.mapped.kind = Range::kMapped;
    holding.mapped.start = fake::reserve(Range::kMapped, bytes, current->index).start;
    fake::add_range(holding.mapped);
    holdings[start] = holding;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* start) {
  return when_idle("cuMemHostUnregister", [&] {
    const Holding* holding = find_holding(start, Range::kRegistered);
    REQUIRE(holding != nullptr, HOST_MEMORY_NOT_REGISTERED);
    return release(*holding);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned flags) {
  REQUIRE(current != nullptr, INVALID_CONTEXT);
  const std::lock_guard lock(mutex);
  REQUIRE(flags == 0 && fake::is_pinned(host), INVALID_VALUE);
  const Range range = *fake::find_range(host);
  const Holding* holding = find_holding(range.start, Range::kRegistered);
  const char* start = holding != nullptr ? holding->mapped.start : range.start;
  *address = reinterpret_cast<CUdeviceptr>(start + (static_cast<char*>(host) - range.start));
  return CUDA_SUCCESS;
}

// Pageable memory is refused, because the real driver would block the host for it.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
  return on_stream(handle, [&](fake::Stream& stream) {
    REQUIRE(is_reachable(to, bytes) && is_reachable(from, bytes), INVALID_VALUE);
    const size_t copied = fake::has_fault("corrupt") ? bytes / 2 : bytes;
    fake::launch_copy(stream, pointer(to), pointer(from), copied);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  return on_stream(handle, [&](fake::Stream& stream) {
    const auto* word = word_at(address);
    REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ && word != nullptr, INVALID_VALUE);
    stream.wait_until([=] { return static_cast<int32_t>(*word - value) >= 0; });
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWriteValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
  return on_stream(handle, [&](fake::Stream& stream) {
    auto* word = word_at(address);
    REQUIRE(flags == 0 && word != nullptr, INVALID_VALUE);
    stream.launch([=] { *word = value; });
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  REQUIRE(handle != nullptr || current != nullptr, INVALID_CONTEXT);
  *status = stream_of(handle).is_capturing() ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                             : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
