// Finds the taps that each position of a window has, once the sizes are real.
#pragma once

#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {

// Neighbouring positions on one axis, whose taps that lie inside the image are the same.
struct Stretch {
  int64_t begin, end;
  int64_t first_tap, taps;
  int64_t counted_taps;  // that an average divides by
};

// One axis of a Windows, with strides in elements of the image.
struct RealSlide {
  RealSlide(const Slide& slide, const View& image, size_t axis, const RealSizes& real);

  // Returns the offset in the image that a position reads with a tap. It may lie outside.
  int64_t OffsetOf(int64_t position, int64_t tap = 0) const {
    return start + position * stride + tap * tap_stride;
  }

  int64_t count, taps;
  int64_t start, stride, tap_stride;
  std::vector<Stretch> stretches;  // in order
};

// Part of the positions of an image.
struct Rectangle {
  Stretch down, across;
};

// The positions that one call of a kernel takes: some in a row of an image, and as many again in
// each iteration of `repeats`.
struct RealWindows {
  // Takes both loops from the request.
  RealWindows(const Windows& windows, KernelRequest& request);

  // Divides the positions from `first` on. It visits the rectangles of each line from the left,
  // with the offset of their first result. One has several lines only if `joins_lines`.
  template <class Visit>
  void ForEachRectangle(int64_t first, bool joins_lines, Visit visit) const {
    const int64_t width = across.count, end = first + positions.count;
    const Stretch* lines = down.stretches.data();
    for (int64_t at = first, line = first / width; at < end;) {
      while (lines->end <= line) ++lines;
      const int64_t left = at - line * width, right = std::min(width, end - line * width);
      const bool are_whole = joins_lines && left == 0 && right == width;
      Rectangle part{*lines, {}};
      part.down.begin = line;
      part.down.end = are_whole ? std::min(lines->end, end / width) : line + 1;
      for (const Stretch& columns : across.stretches) {
        part.across = columns;
        part.across.begin = std::max(columns.begin, left);
        part.across.end = std::min(columns.end, right);
        if (part.across.begin >= part.across.end) continue;
        visit(part, (line * width + part.across.begin - first) * positions.strides[0]);
      }
      line = part.down.end;
      at = line * width;
    }
  }

  // Returns the first position of an iteration of `repeats`.
  int64_t FirstPosition(kernels::Operands operands, int64_t repeat) const {
    return int64_t(reinterpret_cast<uintptr_t>(operands[position_operand])) +
           repeat * repeats.strides[position_operand];
  }

  RealSlide down, across;
  size_t position_operand;
  Nest::Loop positions, repeats;
};

}  // namespace ort_recurrent::program
