// Finds the taps that each position of a window has, once the sizes are real.
#pragma once

#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {

// Neighbouring positions on one axis, whose taps that lie inside the image are the same.
struct Stretch {
  int64_t count() const { return end - begin; }

  int64_t begin, end;
  int64_t first_tap, taps;
  int64_t counted_taps;  // that an average divides by
};

// One axis of a Windows, with strides in elements of the image.
struct RealSlide {
  RealSlide(const Slide& slide, const View& image, size_t axis, const RealSizes& real);

  int64_t count, taps;
  int64_t start, stride, tap_stride;
  std::vector<Stretch> stretches;  // in order
};

// Positions that all have the same taps, in one image or in several.
struct Rectangle {
  Stretch down{}, across{};
  int64_t images;  // iterations of `repeats`
  // Offsets for its first position: of the result, and of the first tap, which may lie outside.
  int64_t out = 0, x = 0;
};

// The positions that one call of a kernel takes: some in a row of an image, and as many again in
// each iteration of `repeats`.
struct RealWindows {
  // Takes both loops from the request.
  RealWindows(const Windows& windows, KernelRequest& request);

  template <class Visit>
  void ForEachRectangle(kernels::Operands operands, Visit visit) const {
    const int64_t first = int64_t(reinterpret_cast<uintptr_t>(operands[position_operand]));
    const int64_t shift = repeats.strides[position_operand];
    if (shift == 0) return Divide(first, {.images = repeats.count}, visit);
    for (int64_t i = 0; i < repeats.count; ++i) {
      const Rectangle start{
          .images = 1, .out = i * repeats.strides[0], .x = i * repeats.strides[1]};
      Divide(first + i * shift, start, visit);
    }
  }

  RealSlide down, across;
  size_t position_operand;
  Nest::Loop positions, repeats;

 private:
  template <class Visit>
  void Divide(int64_t first, const Rectangle& start, Visit visit) const {
    const int64_t width = across.count, end = first + positions.count;
    const Stretch* lines = down.stretches.data();
    for (int64_t at = first, line = first / width; at < end; at = line * width) {
      while (lines->end <= line) ++lines;
      const int64_t left = at - line * width, right = std::min(width, end - line * width);
      Rectangle part = start;
      part.down = *lines;
      part.down.begin = line;
      part.down.end = right - left == width ? std::min(lines->end, end / width) : line + 1;
      for (const Stretch& columns : across.stretches) {
        part.across = columns;
        part.across.begin = std::max(columns.begin, left);
        part.across.end = std::min(columns.end, right);
        if (part.across.count() <= 0) continue;
        part.out = start.out + (line * width + part.across.begin - first) * positions.strides[0];
        part.x = start.x + down.start + line * down.stride + across.start +
                 part.across.begin * across.stride;
        visit(part);
      }
      line = part.down.end;
    }
  }
};

}  // namespace ort_recurrent::program
