#include "rnn/packed_cells.h"

#include "base/cost.h"
#include "rnn/small_cells.h"

namespace ort_recurrent {
namespace {

using kernels::PackedCells;

// The weights of x must stay in L1.
constexpr size_t kMostInputs = 32;

const kernels::CellKernels<float>& Widest() { return kernels::ThisCpu().target->f32; }

size_t InputsOf(const Sequence<float>& s) { return s.is_projected ? 0 : s.matrices.sizes.inputs; }

PackedCells::Track TrackOf(const Sequence<float>& s, size_t direction, size_t first_row) {
  const Matrices<float>::Direction& matrices = s.matrices.directions[direction];
  const Vectors<float>::Direction& vectors = s.vectors.directions[direction];
  const ptrdiff_t way = s.spec.IsReversed(direction) ? -1 : 1;
  const size_t first_step = way < 0 ? s.steps - 1 : 0;
  const auto rows = [&](const Strided& tensor, size_t step, size_t of_direction) {
    return PackedCells::Rows{tensor.FloatsAt(step, of_direction, first_row), tensor.strides[kRows]};
  };
  const PackedCells::Rows x =
      s.is_projected
          ? PackedCells::Rows{const_cast<float*>(s.projected) + first_row * s.projected_stride,
                              ptrdiff_t(s.projected_stride)}
          : rows(s.x, first_step, 0);
  return {matrices.input.float_panels(),
          matrices.recurrent.float_panels(),
          DataOrNull(vectors.input_bias),
          DataOrNull(vectors.recurrent_bias),
          x,
          rows(s.y, first_step, direction),
          way * s.x.strides[kSteps],
          way * s.y.strides[kSteps],
          rows(s.h0, 0, direction),
          rows(s.c0, 0, direction),
          rows(s.h, 0, direction),
          rows(s.c, 0, direction)};
}

}  // namespace

bool CanPackCells(const Sequence<float>& s) {
  const size_t lanes = Widest().lanes, inputs = s.matrices.sizes.inputs;
  return HasSmallCells(s) && lanes > 4 &&
         PackedCells::kFewestInAVector * s.matrices.sizes.hidden <= lanes && inputs > 0 &&
         InputsOf(s) <= kMostInputs;
}

bool IsWorthPacking(const Sequence<float>& s, size_t layers) {
  const size_t cells = layers * s.spec.directions * s.rows;
  return cells > 1 && cells * s.steps >= cost::kCellStepsWorthPacking;
}

bool AreAlike(const Sequence<float>& first, const Sequence<float>& second) {
  const auto form = [](const Sequence<float>& s) {
    return std::tuple(s.spec.first_stage(), s.spec.options[0].clips_nan, s.spec.directions,
                      s.matrices.sizes.inputs, s.matrices.sizes.hidden, s.is_projected);
  };
  return form(first) == form(second);
}

size_t PackedCellsScratchBytes(const Sequence<float>& s, size_t layers) {
  const size_t rows = PackedCells::kFirstRow + s.matrices.sizes.hidden + InputsOf(s);
  return CeilDiv(layers * s.spec.directions, PackedCells::kFewestInAVector) * rows *
         s.spec.gates() * kernels::kMaxVectorBytes;
}

Buffer PackCellWeights(std::span<const Sequence<float>> layers) {
  Buffer weights(PackedCellsScratchBytes(layers[0], layers.size()));
  RunPackedCells(layers, 0, 0, weights.data());
  return weights;
}

void RunPackedCells(std::span<const Sequence<float>> layers, size_t begin, size_t end,
                    std::byte* scratch, bool has_weights) {
  const Sequence<float>& s = layers[0];
  PackedCells::Track tracks[PackedCells::kMostTracks];
  size_t count = 0;
  for (const Sequence<float>& layer : layers) {
    for (size_t d = 0; d < s.spec.directions; ++d) tracks[count++] = TrackOf(layer, d, begin);
  }
  const Matrices<float>::Direction& matrices = s.matrices.directions[0];
  Widest().packed_cells[s.spec.options[0].clips_nan][size_t(s.spec.first_stage())](
      {tracks, count, end - begin, s.steps, InputsOf(s), s.matrices.sizes.hidden,
       matrices.input.lanes(), matrices.input.panel_bytes() / sizeof(float),
       matrices.recurrent.panel_bytes() / sizeof(float), has_weights},
      reinterpret_cast<float*>(scratch));
}

}  // namespace ort_recurrent
