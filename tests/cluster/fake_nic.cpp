// A libucp that is the real one, but also lists a NIC that this machine lacks: FAKE_NIC, as in
// "srd/efa0:1". No peer is reached through it. Each start of UCX is logged to FAKE_NIC_LOG.

#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <cstdio>
#include <cstdlib>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

bool has_events = false;

// The real ones return an error, or check nothing, depending on how UCX was built.
void require_events() {
  if (!has_events) {
    std::abort();
  }
}

}  // namespace

extern "C" {

ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t* params,
                              const ucp_config_t* config, ucp_context_h* context) {
  has_events = (params->features & UCP_FEATURE_WAKEUP) != 0;
  const bool has_count = (params->field_mask & UCP_PARAM_FIELD_ESTIMATED_NUM_EPS) != 0;
  std::FILE* log = std::fopen(std::getenv("FAKE_NIC_LOG"), "a");
  std::fprintf(log, "events=%d endpoints=%zu\n", has_events ? 1 : 0,
               has_count ? params->estimated_num_eps : 1);
  std::fclose(log);
  return REAL(ucp_init_version)(major, minor, params, config, context);
}

void ucp_context_print_info(ucp_context_h context, FILE* stream) {
  REAL(ucp_context_print_info)(context, stream);
  if (const char* nic = std::getenv("FAKE_NIC")) {
    std::fprintf(stream, "#      resource 99 :  md 9  dev 9  flags -- %s\n", nic);
  }
}

ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int* fd) {
  require_events();
  return REAL(ucp_worker_get_efd)(worker, fd);
}

ucs_status_t ucp_worker_arm(ucp_worker_h worker) {
  require_events();
  return REAL(ucp_worker_arm)(worker);
}
}
