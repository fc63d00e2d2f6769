// Turns operations on views into tasks with every size and offset worked out, and lays out the
// arena that they work in. Each task goes to the least frequent stage that its operands allow,
// which is all that hoisting takes.
#pragma once

#include <array>
#include <functional>
#include <map>

#include "iterator/view.h"
#include "rnn/matrix.h"

namespace ort_recurrent::iterator {

using Task = std::function<void(const Frame&)>;

class Builder {
 public:
  // Memory is reused within `repeated`, the most frequent stage that the program has. Values of
  // the others must outlast all of its tasks.
  Builder(int64_t chunk_steps, Stage repeated, size_t threads, PoolSize& pool_size)
      : chunk_steps(chunk_steps), threads(threads), pool_size(pool_size), repeated_(repeated) {}

  // The stage of a result of `operands`, which become fit for that stage.
  static Stage Align(std::span<View> operands);

  View Allocate(Stage stage, const Ints& shape);
  // Untyped room in the arena, for a task's own use.
  Address Reserve(size_t bytes);
  void Emit(Stage stage, Task task) { tasks[size_t(stage)].push_back(std::move(task)); }

  // A task that writes exactly `to`, broadcasting `from`.
  static Task CopyTask(const View& from, const View& to);
  void Copy(const View& from, const View& to);
  View Copied(const View& view);
  View Contiguous(const View& view) { return view.IsContiguous() ? view : Copied(view); }

  View Map(const kernels::MapKernel& kernel, std::vector<View> operands, float alpha, float beta);
  // Folds the last `axes` axes away.
  View Reduce(const kernels::ReduceKernel& kernel, const View& view, size_t axes);
  // x times a constant matrix, whose strips give `columns` results.
  View Linear(View x, const Matrix<float>& matrix, const std::vector<float>& bias, size_t columns);
  View MatMul(View a, View b);

  const int64_t chunk_steps;
  const size_t threads;
  PoolSize& pool_size;

  std::array<std::vector<Task>, 3> tasks;
  size_t arena_bytes = 0;
  size_t chunk_bytes = 0;           // of the arena, for values at Stage::kChunk
  size_t hoisted_weight_bytes = 0;  // that a chunk reads

 private:
  View WithContiguousRows(const View& view);
  // Room for whole strips in each row.
  View AllocateProduct(Stage stage, Ints shape, size_t lanes);

  const Stage repeated_;
  std::multimap<size_t, Address> free_;  // by size in bytes
};

}  // namespace ort_recurrent::iterator
