// Lists all that a plan may depend on, and decides which of those numbers a new plan leaves free.
#pragma once

#include "program/plan/plan.h"

namespace ort_recurrent::program {

struct PlanKey {
  PlanKey() = default;
  // With `any_length`, it leaves out the number of steps.
  PlanKey(const Program& program, const PlanRequest& request, bool any_length) {
    Assign(program, request, any_length);
  }
  void Assign(const Program& program, const PlanRequest& request, bool any_length);

  // Whether only sizes and keyed values differ, so that one plan might serve both.
  bool IsLike(const PlanKey& other) const;
  bool is_for_any_length() const;
  bool operator==(const PlanKey& other) const { return numbers == other.numbers; }

  // First the threads, the types, the ranks and any loans; then the steps, sizes and keyed values.
  Ints numbers;
  size_t first_size = 0;
  size_t hash = 0;
};

// For each run-time input, the axes whose sizes the model leaves free. Inputs may be left out.
using FreeAxes = std::vector<std::vector<size_t>>;

// Returns the key of a call that might come next, in which those axes have other sizes. One of size
// 1 stays as it is, since no other size could share its plan.
PlanKey KeyWithOtherSizes(const Program& program, PlanRequest request, bool any_length,
                          const FreeAxes& free_axes);

// Returns the key's numbers, of which those that differ in any of the `others` are free. Numbers
// that have always been equal are one size.
Sizes FreeWhatVaries(const PlanKey& key, std::span<const PlanKey* const> others, SizeClass& sizes);

// Returns the request in terms of those numbers.
PlanSizes SizesOf(const Program& program, const PlanRequest& request, SizeSpan numbers);

}  // namespace ort_recurrent::program
