// Max and average pooling. Padding is never read: the borders are tasks with fewer taps.
#include "program/instructions/sweeps.h"

namespace ort_recurrent::program {
namespace {

// The integers, which go on with five for each axis.
enum : size_t { kCeilMode, kCountsPadding, kPadding, kFirstAxis };
// What an average divides by: the taps on the input, those on its padding too, or all of them.
enum : int64_t { kCountsInput, kCountsPadded, kCountsWindow };

struct Part {
  Sweep sweep;
  Size counted_taps;  // that an average divides by
};

std::vector<Part> PartsOf(const Lowering& l, size_t first, const Size& size) {
  WindowAxis window = WindowAxis::Read(l, first + 1, l.Integer(first));
  window.ApplyPadding(l, kPadding, size);
  if (window.before < 0 || window.after < 0) Fail("its padding must not be negative");
  const Size padded_size = window.before + size + window.after;
  // ORT rounds towards zero, so an axis a little shorter than the window has one result, or none.
  const Size lacking = window.reach() - padded_size;
  if (lacking >= window.stride && lacking < 2 * window.stride) return {};
  // A last window may hang over the end, if it starts before the padding there.
  if (l.Integer(kCeilMode) || lacking > 0) window.after += window.stride - 1;
  Sweep sweep = SweepOf(window, size);
  if (l.Integer(kCeilMode) && sweep.count > 1 &&
      (sweep.count - 1) * window.stride >= window.before + size) {
    sweep.count -= 1;
  }

  const int64_t counts = l.IntegerWithin(kCountsPadding, kCountsInput, kCountsWindow);
  std::vector<Part> parts;
  sweep.in_start += window.before;
  for (Sweep padded : SplitAtBorders(sweep, padded_size)) {
    padded.in_start -= window.before;
    for (const Sweep& inside : SplitAtBorders(padded, size)) {
      const Size counted[] = {inside.taps, padded.taps, window.taps};
      parts.push_back({inside, counted[counts]});
    }
  }
  return parts;
}

void LowerPool(Lowering& l) {
  const size_t rank = l.FloatOperand(0).rank();
  if (rank != 3 && rank != 4) Fail("its operand must have rank 3 or 4, but has rank ", rank);
  const Value x = rank == 3 ? l.Operand(0).WithAxis(kHeight) : l.Operand(0);
  const std::vector<Part> downs =
      rank == 3 ? std::vector<Part>{{SweepOf({}, 1), 1}} : PartsOf(l, kFirstAxis, x.shape[kHeight]);
  const std::vector<Part> acrosses = PartsOf(l, kFirstAxis + 5 * (rank - 3), x.shape[kWidth]);
  const auto end_of = [](const std::vector<Part>& parts) {
    return parts.empty() ? 0 : parts.back().sweep.out_start + parts.back().sweep.count;
  };
  const Sizes shape = {x.shape[0], x.shape[kChannels], end_of(downs), end_of(acrosses)};
  if (downs.empty() || acrosses.empty()) {
    const View empty = l.builder.Allocate(shape, kChannelsFirst);
    return l.Define(rank == 3 ? empty.WithoutAxis(kHeight) : empty);
  }

  const bool by_channel = PrefersChannelLanes(x, acrosses[0].sweep.in_step, 1, shape[kWidth]);
  const Order& order = by_channel ? kChannelsLast : kChannelsFirst;
  const View in = x.pieces.size() > 1 ? l.builder.Copied(x, order)
                                      : l.builder.WithContiguous(x.Largest(), order.back());
  const View out = l.builder.Allocate(shape, order);
  const bool averages = l.instruction.name == "AveragePool";
  TapReducing reduction{FindReduction(averages ? "ReduceSum" : "ReduceMax")->across_taps};
  for (size_t i = 0; i < downs.size() && out.count() != 0; ++i) {
    for (const Part& across : acrosses) {
      const Part& down = downs[i];
      if (averages) reduction.divisor = std::max<Size>(1, down.counted_taps * across.counted_taps);
      l.builder.Emit(
          {reduction,
           {ResultsOf(out, down.sweep, across.sweep), WindowsOn(in, down.sweep, across.sweep)},
           out.rank()});
    }
  }
  l.Define(rank == 3 ? out.WithoutAxis(kHeight) : out);
}

constexpr Opcode kOpcodes[] = {
    {"MaxPool", 1, 1, LowerPool},
    {"AveragePool", 1, 1, LowerPool},
};

}  // namespace

std::optional<Opcode> PoolOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
