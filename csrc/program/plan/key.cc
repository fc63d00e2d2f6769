#include "program/plan/key.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "program/slices.h"

namespace ort_recurrent::program {
namespace {

// It stands for the number of steps, where a plan serves for any.
constexpr int64_t kAnyLength = -1;
// The numbers before those of the inputs.
constexpr size_t kFirstType = 4;
constexpr size_t kNumbersOfALoan = 4;

size_t FirstSizeOf(const PlanRequest& request) {
  return kFirstType + request.inputs.size() + kNumbersOfALoan * request.lent.size();
}

Tensor SeenInStep(const Program& program, const PlanRequest& request, size_t place) {
  const size_t input = program.run_time_inputs[place];
  if (!program.inputs[input].is_keyed) return request.inputs[place];
  return KeyIn(program, input, request.inputs[place], request.first_step);
}

size_t KeyedCount(const Program& program, size_t place, const Tensor& seen) {
  return program.inputs[program.run_time_inputs[place]].is_keyed ? size_t(CountOf(seen.dims)) : 0;
}

// An integer's value, or the bits of anything else.
int64_t NumberIn(const Tensor& tensor, size_t index) {
  if (tensor.type == DataType::kInt32) return static_cast<const int32_t*>(tensor.data)[index];
  const size_t size = SizeOf(tensor.type);
  int64_t number = 0;
  std::memcpy(&number, static_cast<const std::byte*>(tensor.data) + index * size, size);
  return number;
}

std::optional<size_t> AxisOfSteps(const Program& program, size_t place, Dims shape) {
  const size_t input = program.run_time_inputs[place];
  const auto port = std::ranges::find(program.sliced, input, &SlicedInput::input);
  if (port == program.sliced.end() || program.inputs[input].is_keyed) return std::nullopt;
  return AxisOf(shape, port->axis);
}

}  // namespace

void PlanKey::Assign(const Program& program, const PlanRequest& request, bool any_length) {
  first_size = FirstSizeOf(request);
  numbers.reserve(first_size + 2 + 4 * request.inputs.size());
  numbers = {int64_t(request.threads), request.chunk_steps == 0, any_length,
             program.tests_first_step && request.first_step == 0};
  numbers.resize(kFirstType + request.inputs.size());
  for (const auto& [place, output, axis, capacity] : request.lent)
    numbers.insert(numbers.end(), {int64_t(place), int64_t(output), axis, capacity});
  numbers.insert(numbers.end(), {any_length ? kAnyLength : request.steps, request.chunk_steps});
  for (size_t place = 0; place < request.inputs.size(); ++place) {
    const Tensor seen = SeenInStep(program, request, place);
    const size_t start = numbers.size(), values = KeyedCount(program, place, seen);
    numbers[kFirstType + place] = int64_t(seen.dims.size() << 16 | values << 8) | int(seen.type);
    numbers.insert(numbers.end(), seen.dims.begin(), seen.dims.end());
    const std::optional<size_t> axis = AxisOfSteps(program, place, seen.dims);
    if (any_length && axis) numbers[start + *axis] = kAnyLength;
    for (size_t i = 0; i < values; ++i) numbers.push_back(NumberIn(seen, i));
  }
  hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t)});
}

bool PlanKey::IsLike(const PlanKey& other) const {
  return std::ranges::equal(Dims(numbers).first(first_size),
                            Dims(other.numbers).first(other.first_size));
}

bool PlanKey::is_for_any_length() const { return numbers[first_size] == kAnyLength; }

PlanKey KeyWithOtherSizes(const Program& program, PlanRequest request, bool any_length,
                          const FreeAxes& free_axes) {
  std::vector<Tensor> inputs(request.inputs.begin(), request.inputs.end());
  std::vector<Ints> shapes(free_axes.size());
  bool steps_vary = program.step_count && !free_axes.empty();
  for (size_t place = 0; place < free_axes.size(); ++place) {
    if (program.inputs[program.run_time_inputs[place]].is_keyed) continue;
    Ints& shape = shapes[place] = {inputs[place].dims.begin(), inputs[place].dims.end()};
    for (const size_t axis : free_axes[place]) {
      if (axis < shape.size() && shape[axis] > 1) ++shape[axis];
      steps_vary |= axis == AxisOfSteps(program, place, shape);
    }
    inputs[place].dims = shape;
  }
  request.inputs = inputs;
  for (int64_t* const steps : {&request.steps, &request.chunk_steps}) {
    if (steps_vary && *steps > 2) --*steps;
  }
  return {program, request, any_length};
}

Sizes FreeWhatVaries(const PlanKey& key, std::span<const PlanKey* const> others, SizeClass& sizes) {
  Sizes numbers(key.numbers.begin(), key.numbers.end());
  std::map<Ints, Size> by_history;
  for (size_t i = key.first_size; i < numbers.size(); ++i) {
    Ints history = {key.numbers[i]};
    for (const PlanKey* const other : others) history.push_back(other->numbers[i]);
    if (std::ranges::count(history, history[0]) == std::ssize(history)) continue;
    const auto [found, is_new] = by_history.try_emplace(std::move(history));
    if (is_new) found->second = sizes.Given(i, key.numbers[i]);
    numbers[i] = found->second;
  }
  return numbers;
}

PlanSizes SizesOf(const Program& program, const PlanRequest& request, SizeSpan numbers) {
  numbers = numbers.subspan(FirstSizeOf(request));
  const auto take = [&](size_t count) {
    const SizeSpan taken = numbers.first(count);
    numbers = numbers.subspan(count);
    return Sizes(taken.begin(), taken.end());
  };
  const Sizes steps = take(2);
  PlanSizes sizes{{},
                  steps[0].IsAlways(kAnyLength) ? request.steps : steps[0],
                  steps[1],
                  request.threads,
                  request.first_step == 0,
                  request.lent};
  for (size_t place = 0; place < request.inputs.size(); ++place) {
    const Tensor seen = SeenInStep(program, request, place);
    Sizes shape = take(seen.dims.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis].IsAlways(kAnyLength)) shape[axis] = seen.dims[axis];
    }
    sizes.inputs.push_back({seen, std::move(shape), take(KeyedCount(program, place, seen))});
  }
  return sizes;
}

}  // namespace ort_recurrent::program
