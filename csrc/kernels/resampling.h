// The geometry of the kernels that read between the entries of a tensor. They work out places in
// float32, step by step as ONNX Runtime does, so that they pick the same entries.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_recurrent::kernels {

// docs/program-format.md gives the meaning of these numbers.
enum class Interpolation : uint8_t { kNearest, kLinear, kCubic };
enum class Outside : uint8_t { kZeros, kBorder, kReflection };
enum class Alignment : uint8_t {
  kAsymmetric,
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kCorners,
  kTfHalfPixel,
};
enum class Rounding : uint8_t { kFloor, kCeil, kPreferFloor, kPreferCeil, kCeilIfShrinking };

// A result of [places][channels], in which all channels of a place are blended alike.
struct Blending {
  size_t places, channels;
  ptrdiff_t out_place_stride, out_channel_stride, x_channel_stride;
};

// An axis of x that is read between its entries. An offset within a channel must fit 32 bits.
struct SampledAxis {
  int32_t size, stride;
};

struct GridMode {
  Interpolation interpolation;
  Outside outside;
  bool aligns_corners;
};

// Reads a picture at the places that a grid lists. The operands are out, x and the grid.
struct GridSampling {
  GridMode mode;
  Blending blending;
  SampledAxis down, across;
  ptrdiff_t grid_place_stride, grid_pair_stride;
};

struct ResizeMode {
  Interpolation interpolation;  // not cubic
  Alignment alignment;
  Rounding rounding;
};

// Reads one axis at evenly spaced places. The operands are out and x.
struct AxisResizing {
  ResizeMode mode;
  Blending blending;
  SampledAxis axis;
  float scale;
};

}  // namespace ort_recurrent::kernels
