#include "rnn/small_cells.h"

#include <algorithm>

namespace ort_recurrent {
namespace {

using Cells = kernels::SmallCells<float>;

constexpr size_t kMaxLanes = kernels::kMaxVectorBytes / sizeof(float);
// Rows of x that are projected at once, in all directions together.
constexpr size_t kChunkRows = 96;

struct Room {
  float projected[kChunkRows * 4 * kMaxLanes];
  float h[Cells::kMost][kMaxLanes], c[Cells::kMost][kMaxLanes];  // between chunks
};
static_assert(sizeof(Room) <= kSmallCellsScratchBytes);

auto KernelOf(const Sequence<float>& s) {
  const kernels::CellKernels<float>& cell = kernels::TargetFor(s.matrices.sizes.hidden).f32;
  return cell.small_cells[s.spec.options[0].clips_nan][size_t(s.spec.first_stage())];
}

// Steps from `first_step` on, of rows from `first_row` on.
void RunChunk(const Sequence<float>& s, size_t first_row, size_t rows, size_t first_step,
              size_t steps, Room& room) {
  kernels::SmallCell<float> cells[Cells::kMost];
  const bool is_first = first_step == 0, is_last = first_step + steps == s.steps;
  size_t count = 0;
  for (size_t d = 0; d < s.spec.directions; ++d) {
    const Matrices<float>::Direction& matrices = s.matrices.directions[d];
    const Vectors<float>::Direction& vectors = s.vectors.directions[d];
    const ptrdiff_t way = s.spec.IsReversed(d) ? -1 : 1;
    const size_t time = way < 0 ? s.steps - 1 - first_step : first_step;

    const size_t width = matrices.input.panel_count() * matrices.input.lanes();
    float* const projected = room.projected + count * steps * width;
    if (!s.is_projected) {
      const void* x[kChunkRows];
      for (size_t r = 0; r < rows; ++r) {
        for (size_t k = 0; k < steps; ++k)
          x[r * steps + k] = s.x.FloatsAt(time + k * size_t(way), 0, first_row + r);
      }
      matrices.Project(x, rows * steps, 0, matrices.input.panel_count(),
                       DataOrNull(vectors.input_bias), projected, width, false);
    }
    for (size_t r = 0; r < rows; ++r, ++count) {
      const size_t row = first_row + r;
      cells[count] = {
          matrices.recurrent.float_panels(),
          DataOrNull(vectors.recurrent_bias),
          s.is_projected ? s.projected + row * s.projected_stride : projected + r * steps * width,
          ptrdiff_t(width),
          s.y.FloatsAt(time, d, row),
          way * s.y.strides[kSteps],
          is_first ? s.h0.FloatsAt(0, d, row) : room.h[count],
          is_first ? s.c0.FloatsAt(0, d, row) : room.c[count],
          is_last ? s.h.FloatsAt(0, d, row) : room.h[count],
          is_last ? s.c.FloatsAt(0, d, row) : room.c[count]};
    }
  }
  const size_t panel_stride = s.matrices.directions[0].recurrent.panel_bytes() / sizeof(float);
  KernelOf(s)({cells, count, steps, s.matrices.sizes.hidden, panel_stride});
}

}  // namespace

bool HasPlainCells(const Sequence<float>& s) {
  if (!KernelOf(s)) return false;
  if (s.type != DataType::kFloat32 || s.steps == 0 || s.ragged || s.mask.data) return false;
  for (const Strided* tensor : {&s.x, &s.h0, &s.c0, &s.y, &s.h, &s.c}) {
    if (tensor->strides[kFeatures] > 1) return false;
  }
  for (size_t d = 0; d < s.spec.directions; ++d) {
    const Matrices<float>::Direction& matrices = s.matrices.directions[d];
    const bool is_plain = s.spec.usual_activations[d] && s.vectors.directions[d].peepholes.empty();
    if (!is_plain || !matrices.input.float_panels() || !matrices.recurrent.float_panels() ||
        matrices.second.panel_count()) {
      return false;
    }
  }
  return true;
}

bool HasSmallCells(const Sequence<float>& s) {
  return s.matrices.directions[0].input.panel_count() == s.spec.gates() && HasPlainCells(s);
}

void RunSmallCells(const Sequence<float>& s, size_t begin, size_t end, std::byte* scratch) {
  Room& room = *reinterpret_cast<Room*>(scratch);
  for (size_t row = begin, rows; row < end; row += rows) {
    rows = CeilDiv(end - row, CeilDiv(end - row, Cells::kMost / s.spec.directions));
    const size_t most_steps = kChunkRows / (rows * s.spec.directions);
    for (size_t step = 0; step < s.steps; step += most_steps) {
      RunChunk(s, row, rows, step, std::min(most_steps, s.steps - step), room);
    }
  }
}

}  // namespace ort_recurrent
