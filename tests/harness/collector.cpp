// Plugs into NVTX and ITT the way that CUPTI and VTune do, and prints the marks that it gets.

#include <cstddef>
#include <cstdio>
#include <cstring>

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

// A domain starts with the flag that enables it.
int* __itt_domain_create(const char*) {
  static int domain[16] = {1};
  return domain;
}

char* __itt_string_handle_create(const char* text) {
  return strdup(text);
}

void __itt_task_begin(int*, IttId, IttId, const char* name) {
  std::printf("ITT %s\n", name);
}
}
