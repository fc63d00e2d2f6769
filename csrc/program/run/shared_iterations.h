// Shares the iterations of a loop among workers.
#pragma once

#include <exception>
#include <vector>

#include "base/threads.h"

namespace ort_recurrent::program {

// Each worker starts on a range of its own, so that a core meets the same data in every call, and
// then helps with the others'.
class SharedIterations {
 public:
  SharedIterations(int64_t count, size_t workers) : ranges_(workers) {
    for (size_t i = 0; i < workers; ++i) {
      ranges_[i].next = count * int64_t(i) / int64_t(workers);
      ranges_[i].end = count * int64_t(i + 1) / int64_t(workers);
    }
  }

  // Calls work(worker) for each, and throws what the first to fail did. See PoolSize for `wanted`.
  template <class Work>
  void Share(ThreadPool* pool, PoolSize* pool_size, size_t wanted, const Work& work) {
    std::atomic_flag failed;
    std::exception_ptr error;
    const auto guarded = [&](size_t worker) {
      try {
        work(worker);
      } catch (...) {
        if (!failed.test_and_set()) error = std::current_exception();
      }
    };
    pool ? pool_size->Run(*pool, ranges_.size(), wanted, guarded) : guarded(0);
    if (error) std::rethrow_exception(error);
  }

  // For a worker: calls run(iteration) until none is left.
  template <class Run>
  void Take(size_t worker, const Run& run) {
    for (size_t i = 0; i < ranges_.size(); ++i) {
      Range& range = ranges_[(worker + i) % ranges_.size()];
      for (int64_t iteration; (iteration = range.next++) < range.end;) run(iteration);
    }
  }

 private:
  struct alignas(kCacheLine) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Range> ranges_;
};

}  // namespace ort_recurrent::program
