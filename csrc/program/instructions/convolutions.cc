// Conv and ConvTranspose. Each is windows on the input times the filters, with no gathered copy. A
// transposed one is a plain one for each phase of its stride, so it computes nothing to discard.
#include <algorithm>
#include <utility>

#include "base/cost.h"
#include "program/instructions/filters.h"
#include "program/instructions/sweeps.h"

namespace ort_recurrent::program {
namespace {

// The integers, which go on with four for each axis.
enum : size_t { kGroups, kPadding, kFirstAxis };

class Convolution {
 public:
  explicit Convolution(Lowering& l)
      : builder_(l.builder), filters_(l.Packed<Filters>()), x_(l.FloatOperand(0)) {
    if (x_.rank() != filters_.rank || x_.shape[kChannels] != filters_.groups * filters_.inputs) {
      Fail("its operand must have rank ", filters_.rank, " and ", filters_.groups * filters_.inputs,
           " channels, but has shape ", ToString(x_.shape));
    }
    if (filters_.rank == 3) x_ = x_.WithAxis(kHeight);
    shape_ = {x_.shape[0], filters_.groups * filters_.outputs, 1, 1};
    sweeps_[kHeight] = {SweepOf({}, 1)};
    if (filters_.rank == 4) ReadAxis(l, kHeight, kFirstAxis, filters_.height);
    ReadAxis(l, kWidth, kFirstAxis + 4 * (filters_.rank - 3), filters_.width);
  }

  Value Lower() {
    by_channel_ = HasChannelLanes();
    const View out = builder_.Allocate(shape_, by_channel_ ? kChannelsLast : kChannelsFirst);
    if (out.count() != 0) {
      for (const size_t axis : {kHeight, kWidth}) PrepareAxis(axis);
      const View in = Input();
      View weights = filters_.layout;
      weights.array = builder_.Constant(filters_.values.get(), {filters_.count}).array;
      const View bias =
          builder_.Constant(filters_.biases.data(), {filters_.groups, filters_.outputs});
      for (const Sweep& down : sweeps_[kHeight]) {
        for (const Sweep& across : sweeps_[kWidth]) {
          const View taps = weights.Narrowed(1, down.tap_start, down.slide.taps, down.tap_step)
                                .Narrowed(2, across.tap_start, across.slide.taps, across.tap_step);
          const View results = ResultsOf(out, down, across);
          if (down.may_overhang || across.may_overhang) {
            builder_.Emit(OverhangingTask({down.slide, across.slide}, results, in, taps, bias));
            continue;
          }
          const View windows = WindowsOn(in, down, across);
          builder_.Emit(filters_.is_depthwise() ? DepthwiseTask(results, windows, taps, bias)
                                                : ProductTask(results, windows, taps, bias));
        }
      }
    }
    const Value made = filters_.rank == 3 ? out.WithoutAxis(kHeight) : out;
    if (!skipped_.front && !skipped_.back) return made;
    return PadWith(made, size_t(skipped_.axis), skipped_.front, skipped_.back, builder_.Scalar(0));
  }

 private:
  void ReadAxis(const Lowering& l, size_t axis, size_t first, int64_t taps) {
    WindowAxis window = WindowAxis::Read(l, first, taps);
    const Size size = x_.shape[axis];
    if (l.instruction.name == "ConvTranspose") {
      l.IntegerWithin(kPadding, 0, 0);
      sweeps_[axis] = TransposedSweeps(window, size, shape_[axis]);
    } else {
      window.ApplyPadding(l, kPadding, size);
      if (l.instruction.unread.axis == int64_t(axis + filters_.rank - 4))
        SkipUnread(window, size, l.instruction.unread);
      sweeps_[axis] = {SweepOf(window, size)};
      shape_[axis] = sweeps_[axis][0].slide.count;
    }
    for (Sweep& sweep : sweeps_[axis]) {
      if (sweep.slide.count == 1) sweep = WithInsideTaps(sweep, size);
    }
  }

  // Takes off the padding that only unread results need, if any result is left.
  void SkipUnread(WindowAxis& window, const Size& size, UnreadEdges unread) {
    if (window.stride != 1 || window.is_padded_by_size) return;
    unread.front = std::clamp<int64_t>(window.before.Pinned(), 0, unread.front);
    unread.back = std::clamp<int64_t>(window.after.Pinned(), 0, unread.back);
    const Size before = window.before - unread.front, after = window.after - unread.back;
    if (unread.front + unread.back == 0 || size + before + after < window.reach()) return;
    window.before = before;
    window.after = after;
    skipped_ = unread;
  }

  // Whether the lanes run along the output channels, or else along W. A wide image has the layout
  // that the program chose. In a narrow one it matters more how many lanes W would leave idle.
  bool HasChannelLanes() const {
    const Sweep& across = sweeps_[kWidth][0];
    const bool is_chosen_last = builder_.layout == ImageLayout::kChannelsLast;
    if (filters_.may_have_width_lanes && !(is_chosen_last && filters_.outputs >= Lanes()) &&
        across.slide.count >= cost::kLongRow * Lanes())
      return is_chosen_last;
    if (filters_.is_depthwise()) return PrefersChannelLanes(x_, across);
    if (!filters_.may_have_width_lanes || filters_.outputs >= Lanes()) return true;
    const Size width = across.slide.count,
               taps = across.slide.taps * sweeps_[kHeight][0].slide.taps;
    const Size transposing =
        x_.Largest().strides[kWidth] == 1 ? 0 : cost::kTransposingAnElement * width;
    return cost::kTapWithWidthLanes * filters_.outputs * DividedUp(width, Lanes()) * taps +
               transposing >
           cost::kTapWithChannelLanes * width * taps;
  }

  // Whether its kernel can leave out the taps that hang over an edge, and gains by it.
  bool LeavesOutTaps() const {
    if (!by_channel_ || filters_.is_depthwise()) return by_channel_;
    return filters_.inputs > cost::kFewChannels &&
           filters_.height * filters_.width <= kernels::Contraction::kMostTaps;
  }

  // Pads the axis if need be, and cuts off what no window reads.
  void PrepareAxis(size_t axis) {
    std::vector<Sweep>& sweeps = sweeps_[axis];
    if (!LeavesOutTaps()) {
      Size before = 0, after = 0;
      for (Sweep& sweep : sweeps) {
        if (!std::exchange(sweep.may_overhang, false)) continue;
        before = Greater(before, -sweep.lowest());
        // A stride may leave the last entries unread, but how many must not matter.
        after = Greater(after, sweep.highest() + sweep.slide.step - x_.shape[axis]);
      }
      if (before > 0 || after > 0) x_ = PadWith(x_, axis, before, after, builder_.Scalar(0));
      for (Sweep& sweep : sweeps) sweep.slide.start += before;
    }
    // One window, as on a streaming model's cache, needs only the entries under its taps.
    if (Slide& only = sweeps[0].slide; sweeps.size() == 1 && only.count == 1 && only.taps > 0) {
      x_ = x_.Narrowed(axis, only.start, only.taps, only.tap_step);
      only.start = 0;
      only.tap_step = 1;
    }
  }

  View Input() {
    // A product broadcasts single values of its input, so within the edges it takes any layout.
    const bool overhangs = std::ranges::any_of(sweeps_[kHeight], &Sweep::may_overhang) ||
                           std::ranges::any_of(sweeps_[kWidth], &Sweep::may_overhang);
    if (by_channel_ && !filters_.is_depthwise() && !overhangs) return builder_.Whole(x_);
    const Order& order = by_channel_ ? kChannelsLast : kChannelsFirst;
    const bool lacks_padding = !by_channel_ && !filters_.is_depthwise() &&
                               ReadsPastColumns(shape_[kWidth]) &&
                               builder_.work.ArrayOf(x_.Largest()).lacks_padding();
    return lacks_padding ? builder_.Copied(x_, order) : InLayout(builder_, x_, order);
  }

  Task OverhangingTask(const Windows& windows, const View& results, const View& in,
                       const View& taps, const View& bias) {
    if (!filters_.is_depthwise())
      return SlidingTask(builder_, Convolving{windows}, results, in, std::array{taps, bias});
    // One group has all of the channels.
    const View weights = taps.WithoutAxis(5).WithoutAxis(4).WithoutAxis(3).Permuted({1, 2, 0});
    return SlidingTask(builder_, WindowReducing{windows, ArrayKernels().depthwise}, results, in,
                       std::array{weights.WithAxis(0), bias.WithoutAxis(1).WithAxis(0)});
  }

  static Task DepthwiseTask(const View& out, const View& windows, const View& taps,
                            const View& bias) {
    const View weights = taps.WithoutAxis(5).WithoutAxis(4).WithoutAxis(3).WithAxis(1).WithAxis(1);
    return {TapReducing{ArrayKernels().weighted_sum},
            {out, windows, weights.Broadcast(windows.dims), bias.WithAxis(1).Broadcast(out.dims)},
            out.rank()};
  }

  Task ProductTask(const View& results, const View& windows, const View& taps,
                   const View& bias) const {
    const View out = Grouped(results, filters_.groups);  // [N, G, H, W, outputs]
    const View x = Grouped(windows, filters_.groups);    // [N, G, H, W, taps, taps, inputs]
    const View addend = bias.WithAxis(1).WithAxis(1).Broadcast(out.dims);
    const auto at_each_position = [&](View view) {
      view = view.WithAxis(0, out.dims[0]);
      return view.WithAxis(kHeight, out.dims[kHeight]).WithAxis(kWidth, out.dims[kWidth]);
    };
    const View weights = at_each_position(taps);  // [N, G, H, W, taps, taps, inputs, panels, lanes]
    if (by_channel_) return {Contracting{}, {out, x, weights, addend}, 4};

    // The outputs are the rows, and W the columns.
    const Order swapped = {0, 1, 2, 4, 3};
    const View a = weights.WithoutAxis(8).WithoutAxis(7).WithoutAxis(kWidth).WithAxis(
        kWidth, filters_.outputs, 1);
    const View b = x.WithoutAxis(kWidth)
                       .WithAxis(kWidth, filters_.outputs)
                       .WithAxis(x.rank(), x.dims[kWidth], 1);
    return {Contracting{}, {out.Permuted(swapped), a, b, addend.Permuted(swapped)}, 4};
  }

  Builder& builder_;
  const Filters& filters_;
  Value x_;
  Sizes shape_;                   // of the result
  std::vector<Sweep> sweeps_[4];  // by axis
  bool by_channel_ = true;
  UnreadEdges skipped_;  // of the whole result; zeros stand for them
};

void LoadConvolution(Instruction& instruction, const Attributes&,
                     std::span<const Tensor> constants) {
  if (instruction.integers.empty()) Fail("it lacks integer ", size_t{kGroups});
  // The last axis is W, and its stride is the first of its four integers.
  const Ints& integers = instruction.integers;
  const size_t rank = ConstantOperand(instruction, 1, constants).dims.size();
  const size_t stride = kFirstAxis + (rank == 4 ? 4 : 0);
  const bool has_width_stride = stride >= integers.size() || integers[stride] != 1;
  instruction.packed = std::make_shared<const Filters>(
      ConstantOperand(instruction, 1, constants), ConstantOperand(instruction, 2, constants),
      instruction.integers[kGroups], instruction.name == "ConvTranspose", has_width_stride);
  instruction.operands.resize(1);
}

void LowerConvolution(Lowering& l) { l.Define(Convolution(l).Lower()); }

constexpr Opcode kOpcodes[] = {
    {"Conv", 2, 3, LowerConvolution, true, LoadConvolution},
    {"ConvTranspose", 2, 3, LowerConvolution, true, LoadConvolution},
};

}  // namespace

std::optional<Opcode> ConvolutionOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
