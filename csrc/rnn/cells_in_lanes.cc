#include "rnn/cells_in_lanes.h"

#include "base/cost.h"
#include "kernels/flush_subnormals.h"
#include "rnn/small_cells.h"

namespace ort_recurrent {
namespace {

using kernels::CellsInLanes;

CellsInLanes::Weights WeightsOf(const Matrix<float>& matrix, const std::vector<float>& bias) {
  return {matrix.float_panels(), DataOrNull(bias), matrix.panel_bytes() / sizeof(float),
          matrix.depth()};
}

CellsInLanes::Direction DirectionOf(const Sequence<float>& s, size_t direction) {
  const Matrices<float>::Direction& matrices = s.matrices.directions[direction];
  const Vectors<float>::Direction& biases = s.vectors.directions[direction];
  const ptrdiff_t way = s.spec.IsReversed(direction) ? -1 : 1;
  const size_t first_step = way < 0 ? s.steps - 1 : 0;
  const auto vectors = [&](const Strided& tensor, size_t step, size_t of_direction) {
    return CellsInLanes::Vectors{tensor.FloatsAt(step, of_direction, 0), tensor.strides[kRows],
                                 way * tensor.strides[kSteps], tensor.strides[kFeatures]};
  };
  return {WeightsOf(matrices.input, biases.input_bias),
          WeightsOf(matrices.recurrent, biases.recurrent_bias),
          vectors(s.x, first_step, 0),
          vectors(s.y, first_step, direction),
          vectors(s.h0, 0, direction),
          vectors(s.c0, 0, direction),
          vectors(s.h, 0, direction),
          vectors(s.c, 0, direction)};
}

}  // namespace

bool CanRunInLanes(const Sequence<float>& s) {
  const Sizes& sizes = s.matrices.sizes;
  return HasPlainCells(s) && !s.is_projected && sizes.inputs > 0 &&
         std::max(sizes.inputs, sizes.hidden) <= kernels::kFloatDepthBlock;
}

double RowCyclesInLanes(const Sequence<float>& s) {
  const Sizes& sizes = s.matrices.sizes;
  const double products = double(s.spec.gates() * (sizes.inputs + sizes.hidden));
  return double(s.steps * s.spec.directions * sizes.hidden) *
         (products / cost::kMultiplyAddsPerCycle + cost::kCyclesForGates);
}

size_t CellsInLanesScratchBytes(const Sequence<float>& s) {
  return s.spec.directions * RoundUp(s.matrices.sizes.hidden, CellsInLanes::kUnitsPerBlock) *
         CellsInLanes::kVectorsPerUnit * kernels::kMaxVectorBytes;
}

void RunCellsInLanes(const Sequence<float>& s, std::byte* scratch) {
  const kernels::FlushSubnormals flush;
  CellsInLanes::Direction directions[2];
  for (size_t d = 0; d < s.spec.directions; ++d) directions[d] = DirectionOf(s, d);
  const kernels::CellKernels<float>& widest = kernels::ThisCpu().target->f32;
  widest.cells_in_lanes[s.spec.options[0].clips_nan][size_t(s.spec.first_stage())](
      {directions, s.spec.directions, s.rows, s.steps, s.matrices.directions[0].input.lanes()},
      reinterpret_cast<float*>(scratch));
}

}  // namespace ort_recurrent
