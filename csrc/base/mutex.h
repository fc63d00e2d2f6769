// A mutex that a forked child never inherits locked, from a thread that the child does not have.
#pragma once

#include <mutex>

namespace ort_recurrent {

// A fork waits for every one of these, in no set order. So while a thread holds one, it must not
// lock, create or destroy another.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace ort_recurrent
