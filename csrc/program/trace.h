// Records the plans that a node makes, and the time that their tasks take, for `inspect --plan` and
// `bench`. A node has a trace only if its session asks.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <vector>

#include "base/mutex.h"

namespace ort_recurrent::program {

struct TaskRecord {
  const char* kind;
  int64_t instruction;  // or -1, for a task that serves a port
  double estimated_cycles;
  std::atomic<int64_t> runs{0}, nanoseconds{0};
};

struct PlanRecord {
  struct Snapshot {
    const char* after_pass;
    std::string text;
  };

  std::string inner_loop;  // the registers of the Loop instructions around it, if any
  std::string request;
  size_t threads;
  bool wants_every_pass;
  std::vector<Snapshot> snapshots{};  // the last is the finished plan
  std::deque<TaskRecord> tasks{};     // of the finished plan
};

class Trace {
 public:
  explicit Trace(bool wants_every_pass) : wants_every_pass_(wants_every_pass) {}

  // Safe to call from many threads. The record lives as long as the trace.
  PlanRecord& AddPlan(std::string inner_loop, std::string request, size_t threads);

  // Returns a line of JSON for each plan. The node's name is in hexadecimal, as it may be any
  // bytes.
  std::string JsonLines(const std::string& node) const;

 private:
  const bool wants_every_pass_;
  ForkSafeMutex mutex_;
  std::deque<PlanRecord> plans_;
};

}  // namespace ort_recurrent::program
