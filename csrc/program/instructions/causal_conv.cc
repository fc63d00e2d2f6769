// CausalConv: a depthwise convolution along time, which starts from the entries before its operand
// and hands on its last ones. Unlike those of a Conv, its weights need not be constant.
#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

enum : size_t { kX, kWeights, kBias, kPast };
enum : size_t { kDilation, kHasSilu };
enum : size_t { kBatch, kChannels, kTime };

// Returns an operand of that shape, or zeros if it is left out.
View OperandOrZeros(Lowering& l, size_t operand, const char* name, const Sizes& shape) {
  if (!l.Has(operand)) return l.builder.Scalar(0).Broadcast(shape);
  const View given = l.WholeFloats(operand);
  if (given.dims != shape)
    Fail("its ", name, " must have shape ", ToString(shape), ", but has ", ToString(given.dims));
  return given;
}

void LowerCausalConv(Lowering& l) {
  Builder& builder = l.builder;
  if (!l.Has(kWeights)) Fail("it must have weights");
  const View x = l.WholeFloats(kX), weights = l.WholeFloats(kWeights);
  if (x.rank() != 3 || weights.rank() != 3 || weights.dims[0] != x.dims[kChannels] ||
      weights.dims[1] != 1 || weights.dims[2] == 0) {
    Fail("weights of shape ", ToString(weights.dims), " do not fit an input of shape ",
         ToString(x.dims));
  }
  const int64_t dilation = l.IntegerWithin(kDilation, 1, kMaxExtent);
  const Size channels = x.dims[kChannels], length = x.dims[kTime], taps = weights.dims[2];
  const Size history = CheckedCount(taps - 1, dilation);
  const View past = OperandOrZeros(l, kPast, "state", {x.dims[kBatch], channels, history});

  const bool has_channel_lanes = length < Lanes() || x.strides[kChannels] == 1;
  const Order order = has_channel_lanes ? Order{kBatch, kTime, kChannels} : PlainOrder(3);
  const View joined = builder.Copied(Value::Joined(std::array<Value, 2>{past, x}, kTime), order);
  const View out = builder.Allocate(x.dims, order);
  const View windows = joined.Narrowed(kTime, 0, length)
                           .WithAxis(3)
                           .WithAxis(4, taps, dilation * joined.strides[kTime]);
  // Copies, since the kernel may read past their ends.
  const View by_tap = builder.Copied(weights, has_channel_lanes ? Order{1, 2, 0} : PlainOrder(3));
  const View bias = builder.Copied(OperandOrZeros(l, kBias, "bias", {channels}), {0});
  builder.Emit({TapReducing{ArrayKernels().weighted_sum},
                {out, windows, by_tap.WithAxis(2).Broadcast(windows.dims),
                 bias.WithAxis(1).Broadcast(out.dims)},
                out.rank()});
  l.Define(l.IntegerWithin(kHasSilu, 0, 1) ? builder.Apply("Silu", {out}) : out);
  l.Define(joined.Narrowed(kTime, length, history));
}

constexpr Opcode kOpcode = {"CausalConv", 2, 4, LowerCausalConv, true, HasResults<2>};

}  // namespace

std::optional<Opcode> CausalConvOpcode(const std::string& name) {
  return FindIn({&kOpcode, 1}, name);
}

}  // namespace ort_recurrent::program
