/* Preloaded, this makes a process read its boot id from the file that PROVE_GPU_BOOT_ID names.
 * ucc_rs takes ranks with different boot ids for different hosts. Rust opens files with open64. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

int open64(const char* path, int flags, ...) {
  mode_t mode = 0;
  if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {
    va_list rest;
    va_start(rest, flags);
    mode = va_arg(rest, mode_t);
    va_end(rest);
  }
  if (strcmp(path, "/proc/sys/kernel/random/boot_id") == 0) {
    const char* own = getenv("PROVE_GPU_BOOT_ID");
    path = own != NULL ? own : path;
  }
  return openat64(AT_FDCWD, path, flags, mode);
}
