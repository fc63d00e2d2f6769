#include "program/trace.h"

#include <cmath>

#include "base/error.h"

namespace ort_recurrent::program {
namespace {

std::string Hexadecimal(const std::string& bytes) {
  constexpr char kDigits[] = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

// The text is ours, so a line break is all that needs escaping.
std::string JsonString(const std::string& text) {
  std::string json = "\"";
  for (const char c : text) json += c == '\n' ? "\\n" : std::string(1, c);
  return json + "\"";
}

std::string Json(const PlanRecord::Snapshot& snapshot) {
  return Join("[", JsonString(snapshot.after_pass), ",", JsonString(snapshot.text), "]");
}

std::string Json(const TaskRecord& task) {
  return Join("[", JsonString(task.kind), ",", task.instruction, ",",
              std::llround(task.estimated_cycles), ",", task.runs.load(), ",",
              task.nanoseconds.load(), "]");
}

template <class List>
std::string JsonList(const List& list) {
  std::string json;
  for (const auto& entry : list) json += Join(json.empty() ? "" : ",", Json(entry));
  return Join("[", json, "]");
}

}  // namespace

PlanRecord& Trace::AddPlan(std::string inner_loop, std::string request, size_t threads) {
  const std::lock_guard lock(mutex_);
  return plans_.emplace_back(
      PlanRecord{std::move(inner_loop), std::move(request), threads, wants_every_pass_});
}

std::string Trace::JsonLines(const std::string& node) const {
  std::string lines;
  for (const PlanRecord& plan : plans_) {
    if (plan.tasks.empty()) continue;  // it failed, or has nothing to do
    lines += Join("{\"node\":", JsonString(Hexadecimal(node)),
                  ",\"inner_loop\":", JsonString(plan.inner_loop),
                  ",\"request\":", JsonString(plan.request), ",\"threads\":", plan.threads,
                  ",\"snapshots\":", JsonList(plan.snapshots), ",\"tasks\":", JsonList(plan.tasks),
                  "}\n");
  }
  return lines;
}

}  // namespace ort_recurrent::program
