// Collects the tasks of one step, and chooses how each result lies in memory. It knows nothing of
// time, caches or threads: the passes in plan/ add those.
#pragma once

#include <map>

#include "base/limits.h"
#include "program/lent_caches.h"
#include "program/task.h"
#include "program/value.h"

namespace ort_recurrent::program {

class Builder {
 public:
  explicit Builder(bool batches_steps) : batches_steps(batches_steps) {}

  // ---- Arrays
  size_t Add(Array array);
  View Allocate(const Sizes& shape, const Order& order, DataType type = DataType::kFloat32);
  // Wraps memory, which must outlive the plan and end in padding.
  View Constant(const void* data, const Sizes& shape, DataType type = DataType::kFloat32);
  View Constant(const Tensor& kept) {
    return Constant(kept.data, {kept.dims.begin(), kept.dims.end()}, kept.type);
  }
  // Copies the data into the plan.
  View Literal(const void* data, const Sizes& shape, DataType type);
  // Returns a constant of int64, though its values may differ from call to call.
  View LiteralSizes(SizeSpan values, const Sizes& shape);
  View Scalar(float value) { return Literal(&value, {}, DataType::kFloat32); }
  DataType TypeOf(const Value& value) const { return work.ArrayOf(value.pieces[0].view).type; }
  bool IsFromConstants(const View& view) const {
    return ChangesOf(view) == Changes::kNever || work.ArrayOf(view).is_deferred;
  }
  Changes ChangesOf(const View& view) const { return work.ArrayOf(view).changes; }

  // ---- Tasks
  // Appends a task. All of an array's writers must come before any of its readers.
  void Emit(Task task);
  void Copy(const Value& from, const View& to, Stage stage = Stage::kChunk);
  View Copied(const Value& value, const Order& order);
  View Converted(const View& view, DataType type);
  // Joins the value's pieces into one view, which the value keeps from then on.
  View Whole(Value& value);
  // Returns the view if it is contiguous along `axis`, or else a copy that is.
  View WithContiguous(const View& view, size_t axis);
  // Broadcasts the operands. The result gets the layout of the largest.
  View EmitElementwise(Operation operation, std::vector<View> operands, DataType type);
  View Apply(const std::string& name, std::vector<View> operands, float alpha = 0, float beta = 0);

  // Returns the flag, an array of one float, that guards test for this condition.
  size_t FlagOf(const View& condition);

  // ---- Values that never change
  // Runs the tasks so far that compute such values, and leaves constants in their place. One that
  // fails is left for the call, which may never take its branch.
  void FoldConstants();
  // Does the same for all tasks, after a pass has moved or dropped some.
  void FoldAllConstants();
  // Computes the view now, and returns true, if it follows from constants alone.
  bool TryToKnow(const View& view);
  // These return the values in row-major order, and throw unless they are constant.
  std::vector<float> KnownFloats(const Value& value);
  Sizes KnownIntegers(const Value& value);

  // Whether the plan will run tasks for several steps at once.
  bool batches_steps;
  // Whether some state is carried from step to step.
  bool has_cycles = false;
  // Whether the plan starts at a call's first step, and whether an instruction relies on that.
  bool is_first_step = false;
  bool holds_for_one_step = false;
  // The instruction that is being lowered, if any, which new tasks are marked with.
  std::optional<size_t> instruction;
  // What the program has chosen for that instruction's result.
  ImageLayout layout = ImageLayout::kAny;
  LentCaches caches;
  Work work;

 private:
  // Whether the view is an image in `layout`.
  bool IsInLayout(const View& view) const;
  // Like Copied, but it makes each copy once.
  View Rearranged(const View& view, const Order& order);
  const Array& KnownArray(const Value& value, DataType type);
  // Makes a deferred array, and all that it is computed from, values that never change.
  void Hasten(size_t array);
  bool TryFolding(const Task& task);

  struct Rearrangement {
    View source;
    Order order;
    View copy;
  };

  std::multimap<size_t, Rearrangement> rearrangements_;  // by the source's array
  std::map<std::pair<size_t, int64_t>, size_t> flags_;   // by the condition's array and offset
  std::map<size_t, std::string> failures_;               // why an array could not be folded
  size_t folded_tasks_ = 0;
  size_t known_bytes_ = 0;
};

// These return the kernel of that name, or null.
const kernels::ElementwiseKernel* FindElementwise(const std::string& name);
const kernels::ElementwiseKernel* FindChain(const char* first, const char* second);
const kernels::ReductionKernel* FindReduction(const std::string& name);

}  // namespace ort_recurrent::program
