// A stand-in for libcuda.so.1, compiled against NVIDIA's header. It has only what ucc_rs calls, and
// refuses what the real driver would. FAKE_DRIVER_FAULT=refuse or =corrupt breaks its IPC.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>
#include <thread>

#include "runtime.h"

namespace {

struct Range {
  enum Kind { kAllocated, kImported, kRegistered } kind;
  size_t bytes;
  int file = -1;
};

struct Handle {
  pid_t process;
  int file;
  size_t bytes;
};

std::mutex mutex;
auto& ranges = *new std::map<CUdeviceptr, Range>;
const CUcontext primary = reinterpret_cast<CUcontext>(&mutex);
thread_local CUcontext current = nullptr;

#define REQUIRE(condition, error) \
  if (!(condition)) {             \
    return CUDA_ERROR_##error;    \
  }

bool has_fault(const std::string& name) {
  const char* fault = std::getenv("FAKE_DRIVER_FAULT");
  return fault != nullptr && name == fault;
}

void* host(CUdeviceptr address) {
  return fake::backing(reinterpret_cast<void*>(address));
}

fake::Stream& stream_of(CUstream stream) {
  return *reinterpret_cast<fake::Stream*>(stream);
}

bool is_reachable(CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto after = ranges.upper_bound(address);
  if (after != ranges.begin()) {
    const auto& [start, range] = *std::prev(after);
    if (address < start + range.bytes) {
      return address + bytes <= start + range.bytes;
    }
  }
  return fake::is_device_address(reinterpret_cast<void*>(address));
}

CUresult map(CUdeviceptr* address, Range range) {
  *address = reinterpret_cast<CUdeviceptr>(fake::reserve(range.bytes));
  const int flags = MAP_SHARED | MAP_FIXED;
  REQUIRE(
      mmap(host(*address), range.bytes, PROT_READ | PROT_WRITE, flags, range.file, 0) != MAP_FAILED,
      MAP_FAILED);
  const std::lock_guard lock(mutex);
  ranges[*address] = range;
  return CUDA_SUCCESS;
}

// Work that is still queued for the memory then crashes.
CUresult unmap(CUdeviceptr address, Range::Kind kind) {
  REQUIRE(current == primary, INVALID_CONTEXT);
  const std::lock_guard lock(mutex);
  const auto found = ranges.find(address);
  REQUIRE(found != ranges.end() && found->second.kind == kind, INVALID_VALUE);
  if (kind != Range::kRegistered) {
    mmap(host(address), found->second.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
         0);
    close(found->second.file);
  }
  ranges.erase(found);
  return CUDA_SUCCESS;
}

std::atomic<uint32_t>& counter(CUdeviceptr address) {
  return *static_cast<std::atomic<uint32_t>*>(host(address));
}

}  // namespace

// How many allocations, imports and registrations have not been given back.
extern "C" size_t fake_driver_holdings() {
  const std::lock_guard lock(mutex);
  return ranges.size();
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
          : error == CUDA_ERROR_MAP_FAILED    ? "CUDA_ERROR_MAP_FAILED"
                                              : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, NOT_SUPPORTED);
  REQUIRE(is_reachable(address, 1), INVALID_VALUE);
  *static_cast<int*>(data) = 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE(ordinal == 0, INVALID_DEVICE);
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  REQUIRE(device == 0, INVALID_DEVICE);
  *context = primary;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  REQUIRE(current == primary, INVALID_CONTEXT);
  const int file = memfd_create("fake GPU", MFD_CLOEXEC);
  REQUIRE(file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0, OUT_OF_MEMORY);
  return map(address, {Range::kAllocated, bytes, file});
}

CUresult cuMemFree(CUdeviceptr address) {
  return unmap(address, Range::kAllocated);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  REQUIRE(current == primary, INVALID_CONTEXT);
  const std::lock_guard lock(mutex);
  const auto found = ranges.find(address);
  REQUIRE(found != ranges.end() && found->second.kind == Range::kAllocated, INVALID_VALUE);
  const Handle fields{getpid(), found->second.file, found->second.bytes};
  std::memcpy(handle->reserved, &fields, sizeof fields);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  Handle fields{};
  std::memcpy(&fields, handle.reserved, sizeof fields);
  REQUIRE(current == primary && fields.process != getpid(), INVALID_CONTEXT);
  REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
  REQUIRE(!has_fault("refuse"), MAP_FAILED);
  const auto path =
      "/proc/" + std::to_string(fields.process) + "/fd/" + std::to_string(fields.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  REQUIRE(file >= 0, MAP_FAILED);
  return map(address, {Range::kImported, fields.bytes, file});
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return unmap(address, Range::kImported);
}

CUresult cuMemHostRegister(void* start, size_t bytes, unsigned flags) {
  REQUIRE(current == primary, INVALID_CONTEXT);
  REQUIRE((flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0, INVALID_VALUE);
  const std::lock_guard lock(mutex);
  const Range range{Range::kRegistered, bytes};
  REQUIRE(ranges.emplace(reinterpret_cast<CUdeviceptr>(start), range).second,
          HOST_MEMORY_ALREADY_REGISTERED);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
  return unmap(reinterpret_cast<CUdeviceptr>(start), Range::kRegistered);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* start, unsigned flags) {
  *address = reinterpret_cast<CUdeviceptr>(start);
  REQUIRE(current == primary && flags == 0 && is_reachable(*address, 1), INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  REQUIRE(current == primary, INVALID_CONTEXT);
  REQUIRE(is_reachable(to, bytes) && is_reachable(from, bytes), INVALID_VALUE);
  const size_t copied = has_fault("corrupt") ? bytes / 2 : bytes;
  stream_of(stream).launch([=] { std::memcpy(host(to), host(from), copied); });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  REQUIRE(current == primary, INVALID_CONTEXT);
  REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ && is_reachable(address, 4), INVALID_VALUE);
  stream_of(stream).launch([=] {
    while (static_cast<int32_t>(counter(address) - value) < 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  });
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
  REQUIRE(current == primary, INVALID_CONTEXT);
  REQUIRE(flags == 0 && is_reachable(address, 4), INVALID_VALUE);
  stream_of(stream).launch([=] { counter(address) = value; });
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = stream_of(stream).is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                           : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
