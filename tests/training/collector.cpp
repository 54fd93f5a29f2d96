// Plugs into NVTX and ITT the way that CUPTI and VTune do, and prints the marks that it gets.

#include <cstddef>
#include <cstdio>

namespace {

constexpr unsigned kNvtxCallbacks = 1, kNvtxCoreModule = 1, kNvtxMarkA = 2;

using Mark = void (*)(const char*);

struct NvtxCallbacks {
  std::size_t size;
  int (*get_functions)(unsigned module, Mark*** table, unsigned* count);
};

struct IttId {
  unsigned long long parts[3];
};

}  // namespace

extern "C" {

int InitializeInjectionNvtx2(const NvtxCallbacks* (*get_table)(unsigned)) {
  Mark** table = nullptr;
  unsigned count = 0;
  get_table(kNvtxCallbacks)->get_functions(kNvtxCoreModule, &table, &count);
  *table[kNvtxMarkA] = [](const char* text) { std::printf("NVTX %s\n", text); };
  return 1;
}

const char* __itt_api_version() {
  return "collector";
}

// A handle starts with its text. ITT makes those that it needs before it has loaded a tool.
void __itt_task_begin(const void*, IttId, IttId, const char* const* handle) {
  std::printf("ITT %s\n", *handle);
}
}
