#include "streams/stream.h"

namespace ort_recurrent::streams {
namespace {

// Returns the length that the inputs have in time, or 0 if none has such an axis.
int64_t LengthOf(Named inputs, const int* time_axes) {
  int64_t length = 0;
  for (size_t i = 0; time_axes && i < inputs.size(); ++i) {
    if (time_axes[i] == -1) continue;
    if (time_axes[i] < 0 || size_t(time_axes[i]) >= inputs[i].rank)
      Fail(Quoted(inputs[i].name), " has no axis ", time_axes[i]);
    const int64_t own = inputs[i].shape[time_axes[i]];
    if (length && own != length) Fail("the inputs have ", length, " and ", own, " frames");
    length = own;
  }
  return length;
}

}  // namespace

Named Stream::Step(Named inputs) {
  model.Rehearse(caller, inputs);
  caller.Advance(true);
  return model.OutputsOf(caller);
}

bool Stream::Prepare(Named largest, const int* time_axes) {
  model.Rehearse(caller, largest);
  const int64_t length = LengthOf(largest, time_axes);
  program::Reserve* const reserve = model.runner().GoRealTime();
  if (!reserve) return false;
  const auto stop_filling = [](program::Reserve* own) { own->is_filling = false; };
  const std::unique_ptr<program::Reserve, decltype(stop_filling)> filling(reserve, stop_filling);
  reserve->is_filling = reserve->wants_exact = true;
  model.Rehearse(caller, largest);
  reserve->wants_exact = false;
  RehearseShorterBlocks(largest, time_axes, length);
  caller.EvenOutSets();
  // A state that changes its shape meets new sizes in every step.
  for (size_t pair = 0; pair < model.ports().pairs.size(); ++pair) {
    if (!std::ranges::equal(caller.Present(pair).view().dims, caller.Next(pair).view().dims))
      return false;
  }
  return true;
}

void Stream::RehearseShorterBlocks(Named largest, const int* time_axes, int64_t length) {
  std::vector<OrtRecurrentTensor> inputs(largest.begin(), largest.end());
  std::vector<Ints> shapes;
  for (OrtRecurrentTensor& input : inputs)
    input.shape = shapes.emplace_back(input.shape, input.shape + input.rank).data();
  const int64_t stride = model.ports().stride;
  // The largest comes last, so that the caller sees the shapes that it leaves.
  for (int64_t frames = stride; frames <= length; frames += stride) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (time_axes[i] >= 0) shapes[i][size_t(time_axes[i])] = frames;
    }
    try {
      model.Rehearse(caller, inputs);
    } catch (const std::invalid_argument&) {
      // The model takes no such block.
    }
  }
}

}  // namespace ort_recurrent::streams
