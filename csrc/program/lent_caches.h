// Plans the changes to caches that a stream has lent (base/loans.h).
//
// A Concat that adds entries after a cache writes only those, into its room, and a Scatter writes
// into the cache itself. Each such result is a further array at the cache's port, so the cache as
// it came is still never written. A loan is taken if its output then lies in place already.
#pragma once

#include <span>

#include "base/loans.h"
#include "program/task.h"
#include "program/value.h"

namespace ort_recurrent::program {

class Builder;

// What a plan needs to know of a loan.
struct LentPort {
  size_t place, output;  // among the run-time inputs, and the outputs
  int64_t axis, capacity;
};

class LentCaches {
 public:
  struct Overwritten {
    size_t array, loan;
  };

  void Expect(std::span<const LentPort> ports);
  // Returns the input as it lies in memory, given a dense view of its port.
  View Open(Work& work, size_t place, const View& dense);

  // Returns the values joined, if the first ends where a cache does and nothing else is put there.
  std::optional<View> TryAppend(Builder& builder, std::span<const Value> values, size_t axis);
  // If a run of elements is in a cache, returns an array at the same place for a task to write.
  std::optional<Overwritten> TryOverwrite(Builder& builder, const View& run);

  // Returns whether the output is a loan's, and if so notes its value.
  bool Close(size_t output, const Value& value);
  // Returns {dropped, length, reach} for each loan, or {} for one that is refused.
  std::vector<Sizes> Changes(const Work& work) const;

 private:
  struct Append {
    View cached, joined;
    std::vector<Value> added;
  };
  struct Cache {
    size_t axis() const { return size_t(port.axis); }
    bool has_room() const { return port.axis != Loan::kNoAxis; }
    // Marks the view's place across the axis as appended to, unless some of that already is.
    bool TryToClaim(const View& across);
    // Returns the entries that the next state drops from the front, if it lies in place.
    std::optional<Size> Dropped() const;

    LentPort port;
    std::optional<View> whole{};
    std::vector<size_t> changed{};  // the arrays at its port that are written
    std::vector<Append> appends{};
    std::vector<bool> is_claimed{};
    std::vector<std::pair<Size, Size>> overwritten{};  // the start and end of each run
    Size reach = 0;
    std::optional<Value> next{};
  };

  Cache* CacheOf(const View& view);

  std::vector<Cache> caches_;
};

}  // namespace ort_recurrent::program
