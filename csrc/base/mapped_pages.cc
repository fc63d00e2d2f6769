#include "base/mapped_pages.h"

#if defined(__linux__)
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/error.h"

namespace ort_recurrent {

void UnloadFilePages(const Tensor& tensor) {
  size_t bytes = SizeOf(tensor.type);
  for (const int64_t size : tensor.dims) bytes *= size_t(size);
  constexpr size_t kWorthAsking = size_t{64} << 10;
  if (bytes < kWorthAsking) return;
  const size_t page = size_t(getpagesize()), address = reinterpret_cast<uintptr_t>(tensor.data);
  const size_t first = CeilDiv(address, page), end = (address + bytes) / page;
  if (first >= end) return;
  std::vector<uint64_t> entries(end - first);
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  const size_t wanted = entries.size() * sizeof(uint64_t);
  const ssize_t got = pread(file, entries.data(), wanted, off_t(first * sizeof(uint64_t)));
  close(file);
  if (got != ssize_t(wanted)) return;

  // A page that was written to is the process's own, and would be lost.
  const auto is_of_file = [](uint64_t entry) { return (entry >> 61 & 1) != 0; };
  for (auto run = entries.begin(); run != entries.end();) {
    run = std::find_if(run, entries.end(), is_of_file);
    const auto stop = std::find_if_not(run, entries.end(), is_of_file);
    void* const start = reinterpret_cast<void*>((first + size_t(run - entries.begin())) * page);
    if (run != stop) madvise(start, size_t(stop - run) * page, MADV_DONTNEED);
    run = stop;
  }
}

}  // namespace ort_recurrent
#else
void ort_recurrent::UnloadFilePages(const Tensor&) {}
#endif
