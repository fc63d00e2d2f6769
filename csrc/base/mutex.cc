#include "base/mutex.h"

#include <unordered_set>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace ort_recurrent {
namespace {

struct AllMutexes {
  std::mutex changing;
  std::unordered_set<std::mutex*> members;
};

AllMutexes& All();

[[maybe_unused]] void LockAll() {
  All().changing.lock();
  for (std::mutex* each : All().members) each->lock();
}

[[maybe_unused]] void UnlockAll() {
  for (std::mutex* each : All().members) each->unlock();
  All().changing.unlock();
}

AllMutexes& All() {
  // Never destroyed: a session may outlive the static objects.
  static AllMutexes& all = []() -> AllMutexes& {
#if !defined(_WIN32)
    pthread_atfork(LockAll, UnlockAll, UnlockAll);
#endif
    return *new AllMutexes;
  }();
  return all;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(All().changing);
  All().members.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(All().changing);
  All().members.erase(this);
}

}  // namespace ort_recurrent
