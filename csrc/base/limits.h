// The limits on a program, which keep a hostile model from exhausting the planner. The graph pass
// reads them from here, through `_core`, and leaves to ONNX Runtime whatever exceeds one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_recurrent {

inline constexpr size_t kMaxInstructions = 65536;
inline constexpr size_t kMaxTasks = size_t{1} << 22;
// A value in more pieces than this is copied into one: each slice looks at all of its pieces.
inline constexpr size_t kMaxPieces = 64;
// As in NumPy.
inline constexpr size_t kMaxRank = 64;
// Of loops inside a program.
inline constexpr size_t kMaxNesting = 4;
// The conditions on the data that one task may wait for.
inline constexpr size_t kMaxGuards = 256;
// The elements of a keyed input.
inline constexpr int64_t kMaxKeyedCount = 8;
// The elements of a constant that the planner may read.
inline constexpr int64_t kMaxKnownCount = 1 << 16;
// The size, stride, dilation and padding of a convolution or a pool.
inline constexpr int64_t kMaxWindowSetting = 1 << 20;
// The amounts of a Pad, and the size, stride and dilation of a Window.
inline constexpr int64_t kMaxExtent = INT32_MAX;
// Beyond this depth an int8 product could overflow its 32-bit sums.
inline constexpr size_t kMaxInt8Depth = 65536;
// The letters in a recurrent op's layout.
inline constexpr size_t kMaxLayoutLetters = 6;

}  // namespace ort_recurrent
