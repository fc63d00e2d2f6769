// Lists all that a plan may depend on, and decides which of those numbers a new plan leaves free.
#pragma once

#include "program/plan/plan.h"

namespace ort_recurrent::program {

struct PlanKey {
  // With `any_length`, it leaves out the number of steps.
  PlanKey(const Program& program, const PlanRequest& request, bool any_length);

  // Whether only sizes and keyed values differ, so that one plan might serve both.
  bool IsLike(const PlanKey& other) const;
  bool operator==(const PlanKey& other) const { return numbers == other.numbers; }

  // First the threads, the types and the ranks; then the steps, sizes and keyed values.
  Ints numbers;
  size_t first_size;
  size_t hash;
};

// Returns the key's numbers, of which those that differ in any of the `others` are free. Numbers
// that have always been equal are one size.
Sizes FreeWhatVaries(const PlanKey& key, std::span<const PlanKey* const> others, SizeClass& sizes);

// Returns the request in terms of those numbers.
PlanSizes SizesOf(const Program& program, const PlanRequest& request, SizeSpan numbers);

// Returns the elements of each input that one step sees.
std::vector<double> VolumesOf(const Program& program, const PlanRequest& request);

}  // namespace ort_recurrent::program
