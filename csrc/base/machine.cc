#include "base/machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>

#if defined(__linux__)
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "base/error.h"

namespace ort_recurrent {
namespace {

// Where the system does not say, the smallest size that is common.
size_t CacheBytes(int level) {
  long bytes = 0;
#if defined(_SC_LEVEL1_DCACHE_SIZE)
  bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#elif defined(__APPLE__)
  size_t size = sizeof bytes;
  sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &size, nullptr, 0);
#endif
  return bytes > 0 ? static_cast<size_t>(bytes) : level == 1 ? 32 << 10 : 512 << 10;
}

Machine Read() {
  const char* const given = std::getenv("ORT_RECURRENT_MACHINE");
  if (!given) return {CacheBytes(1), CacheBytes(2), std::thread::hardware_concurrency()};
  unsigned l1, l2, cores;
  char more;
  if (std::sscanf(given, "%9u,%9u,%9u%c", &l1, &l2, &cores, &more) != 3 || std::min(l1, l2) < 1024)
    Fail("ORT_RECURRENT_MACHINE must be the bytes of L1 and L2, from 1024 up, and the number of ",
         "cores, but is ", Quoted(given));
  return {l1, l2, cores};
}

}  // namespace

const Machine& ThisMachine() {
  static const Machine machine = Read();
  return machine;
}

}  // namespace ort_recurrent
