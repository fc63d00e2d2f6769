// A recurrent node, ready to run: it checks a call's tensors, allocates the outputs and hands the
// rest to the driver. ORT's ops, the NumPy classes and iterator programs all wrap one.
#pragma once

#include <optional>
#include <tuple>

#include "base/threads.h"
#include "rnn/sequence.h"

namespace ort_recurrent {

class Layer {
 public:
  explicit Layer(Spec spec) : spec_(std::move(spec)) {}

  const Spec& spec() const { return spec_; }

  // Packs the weights that never change, once and before any run. `constants` holds those, and
  // `varying` marks the inputs that the node has but that arrive with each call. Throws if the
  // weights are wrong, and leaves the layer as it was.
  void PackConstants(const Inputs& constants, const std::array<bool, kInputCount>& varying);

  // Whether Run still reads this input.
  bool Needs(Input input) const;

  // Safe to call from many threads. Outputs are numbered as the op's are.
  void Run(const Inputs& inputs, Outputs& outputs, ThreadPool* pool) const;

  // For a caller that plans once and runs the driver itself; all weights must have been packed.
  // The sequence has its sizes and strides, with the data of `inputs` and no outputs yet.
  Sequence<float> Describe(const Inputs& inputs) const;
  // Y, then the final h and c.
  template <class T>
  std::array<PerAxis, 3> OutputSizes(const Sequence<T>& sequence) const {
    const int64_t steps = int64_t(sequence.steps), rows = int64_t(sequence.rows);
    const int64_t directions = int64_t(spec_.directions);
    const Sizes& sizes = sequence.matrices.sizes;
    return {{{steps, directions, rows, int64_t(sizes.state), 1},
             {1, directions, rows, int64_t(sizes.state), 1},
             {1, directions, rows, int64_t(sizes.hidden), 1}}};
  }

 private:
  template <class T>
  struct Packed {
    std::optional<Matrices<T>> matrices;
    std::optional<Vectors<T>> vectors;
  };

  template <class T>
  void Pack(const Inputs& constants, bool vectors);
  template <class T>
  Sequence<T> Describe(const Inputs& inputs, const Matrices<T>&, const Vectors<T>&) const;
  template <class T>
  void RunAs(const Inputs& inputs, Outputs& outputs, ThreadPool* pool) const;

  Spec spec_;
  std::tuple<Packed<float>, Packed<double>> packed_;
  mutable PoolSize pool_size_;
  mutable std::atomic<bool> start_backwards_{false};
};

}  // namespace ort_recurrent
