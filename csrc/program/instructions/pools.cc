// Max and average pooling. Padding is never read: a window at an edge has fewer taps.
#include "program/instructions/sweeps.h"

namespace ort_recurrent::program {
namespace {

// The integers, which go on with five for each axis.
enum : size_t { kCeilMode, kCountsPadding, kPadding, kFirstAxis };
// What an average divides by: the taps on the input, those on its padding too, or all of them.
enum : int64_t { kCountsInput, kCountsPadded, kCountsWindow };

Sweep SweepOfPool(const Lowering& l, size_t first, const Size& size) {
  WindowAxis window = WindowAxis::Read(l, first + 1, l.Integer(first));
  window.ApplyPadding(l, kPadding, size);
  if (window.before < 0 || window.after < 0) Fail("its padding must not be negative");
  const Size given_after = window.after;
  // ORT rounds towards zero, so an axis a little shorter than the window has one result, or none.
  const Size lacking = window.reach() - (window.before + size + window.after);
  if (lacking >= window.stride && lacking < 2 * window.stride) return {};
  // A last window may hang over the end, if it starts before the padding there.
  if (l.Integer(kCeilMode) || lacking > 0) window.after += window.stride - 1;
  Sweep sweep = SweepOf(window, size);
  Slide& slide = sweep.slide;
  if (l.Integer(kCeilMode) && slide.count > 1 &&
      (slide.count - 1) * window.stride >= window.before + size) {
    slide.count -= 1;
  }
  const int64_t counts = l.IntegerWithin(kCountsPadding, kCountsInput, kCountsWindow);
  if (counts != kCountsInput) slide.counted_before = window.before;
  if (counts != kCountsInput)
    slide.counted_after = counts == kCountsPadded ? given_after : window.after;
  return sweep;
}

void LowerPool(Lowering& l) {
  const size_t rank = l.FloatOperand(0).rank();
  if (rank != 3 && rank != 4) Fail("its operand must have rank 3 or 4, but has rank ", rank);
  const Value x = rank == 3 ? l.Operand(0).WithAxis(kHeight) : l.Operand(0);
  const Sweep down = rank == 3 ? SweepOf({}, 1) : SweepOfPool(l, kFirstAxis, x.shape[kHeight]);
  const Sweep across = SweepOfPool(l, kFirstAxis + 5 * (rank - 3), x.shape[kWidth]);
  const Sizes shape = {x.shape[0], x.shape[kChannels], down.slide.count, across.slide.count};

  const Order& order = PrefersChannelLanes(x, across) ? kChannelsLast : kChannelsFirst;
  const View out = l.builder.Allocate(shape, order);
  l.Define(rank == 3 ? out.WithoutAxis(kHeight) : out);
  if (out.count() == 0) return;
  const View in = InLayout(l.builder, x, order);
  const bool averages = l.instruction.name == "AveragePool";
  const auto run = FindReduction(averages ? "ReduceSum" : "ReduceMax")->across_taps;
  if (down.may_overhang || across.may_overhang) {
    const WindowReducing reducing{{down.slide, across.slide}, run, averages};
    return l.builder.Emit(SlidingTask(l.builder, reducing, out, in));
  }
  const TapReducing reducing{run, averages ? down.slide.taps * across.slide.taps : 1};
  l.builder.Emit({reducing, {out, WindowsOn(in, down, across)}, out.rank()});
}

constexpr Opcode kOpcodes[] = {
    {"MaxPool", 1, 1, LowerPool},
    {"AveragePool", 1, 1, LowerPool},
};

}  // namespace

std::optional<Opcode> PoolOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
