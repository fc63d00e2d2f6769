// A register at plan time: where its float32 values will be, and when. Slices, transposes and most
// reshapes only make new views, and cost nothing in a step.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "rnn/attributes.h"
#include "rnn/tensor.h"
#include "rnn/threads.h"

namespace ort_recurrent::iterator {

// How often a value is computed: once in a call; for a chunk of steps together, if it depends on
// sliced inputs but on no state; or in every step.
enum class Stage : uint8_t { kOnce, kChunk, kStep };

// What a running task sees.
struct Frame {
  float** bases;  // the arena, the inputs, then the outputs; sliced ones move with the chunk
  int64_t step;   // within the chunk
  ThreadPool* pool;
  bool backwards;  // the order to read weights in, which alternates
};

struct Address {
  size_t base = 0;
  int64_t offset = 0;
  int64_t step_stride = 0;

  float* In(const Frame& frame) const {
    return frame.bases[base] + offset + frame.step * step_stride;
  }
};

// Axis 0 is time: the chunk's length at Stage::kChunk, and 1 otherwise. The tensor's own follow.
struct View {
  Address address;
  Ints dims, strides;
  Stage stage = Stage::kOnce;
  bool has_slack = true;        // a kernel may read a vector past any element
  std::shared_ptr<void> lease;  // when the last view lets go, later tasks may reuse the memory
  bool is_state = false;        // the back edges overwrite it

  size_t rank() const { return dims.size() - 1; }
  Ints Shape() const { return {dims.begin() + 1, dims.end()}; }
  bool IsContiguous() const;

  // The position in `dims` of the tensor's axis, which may count from the back.
  size_t AxisAt(int64_t axis) const;

  View Narrowed(size_t at, int64_t start, int64_t count, int64_t step = 1) const;
  View Permuted(const std::vector<size_t>& order) const;
  View WithAxis(size_t at) const;
  View WithoutAxis(size_t at) const;
  // `target` includes time.
  View Broadcast(const Ints& target) const;
  // Empty if the strides do not allow it.
  std::optional<View> Reshaped(const Ints& shape) const;
  // A chunk's value as one step sees it; any other value as it is.
  View ForStep() const;
};

// Throws if the product of the dimensions that are not zero is too large.
int64_t CountOf(Dims dims);
Ints ContiguousStrides(const Ints& dims);
Ints BroadcastShape(const Ints& a, const Ints& b);

}  // namespace ort_recurrent::iterator
