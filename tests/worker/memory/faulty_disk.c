// Preloaded, this makes reads of a file named "data" go wrong in the way that $FAULT says.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_data(int descriptor) {
  char link[64], path[4096];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  const ssize_t length = readlink(link, path, sizeof path);
  return length > 5 && !memcmp(path + length - 5, "/data", 5);
}

static ssize_t refuse(int error) {
  errno = error;
  return -1;
}

ssize_t pread(int descriptor, void* to, size_t bytes, off_t offset) {
  static __thread unsigned calls;
  const char* fault = is_data(descriptor) ? getenv("FAULT") : "";
  if (!strcmp(fault, "no-direct") && fcntl(descriptor, F_GETFL) & O_DIRECT) return refuse(EINVAL);
  if (!strcmp(fault, "bad-sector") && offset >= 1 << 21) return refuse(EIO);
  if (!strcmp(fault, "short") && ++calls % 3 == 0) return refuse(calls % 2 ? EINTR : EAGAIN);
  const ssize_t count = syscall(SYS_pread64, descriptor, to, bytes, offset);
  if (strcmp(fault, "short") || count <= 5000) return count;
  memset((char*)to + 5000, 0, count - 5000);
  return 5000;
}

ssize_t pread64(int descriptor, void* to, size_t bytes, off64_t offset) {
  return pread(descriptor, to, bytes, offset);
}
