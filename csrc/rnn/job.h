// The state of one direction of one group of rows, and its way in from and out to the call's
// tensors. The members of a team share it.
#pragma once

#include <algorithm>
#include <cstring>

#include "base/threads.h"
#include "rnn/schedule.h"

namespace ort_recurrent {

// Steps are counted in the order they run, so a reverse pass's step 0 is each row's own last.
// Rows are longest first, so those still running at any step come first.
template <class T>
struct Job {
  using Row = typename Sequence<T>::Row;

  Job(const Sequence<T>& sequence, const Schedule& plan, Carver& carver)
      : s(sequence),
        sizes(s.matrices.sizes),
        lanes(s.matrices.directions[0].input.lanes()),
        state_stride(PaddedStride<T>(std::max(sizes.hidden, sizes.state))),
        projected_stride(PaddedStride<T>(s.matrices.directions[0].input.panel_count() * lanes)),
        element_bytes(SizeOf(s.type)),
        gates_write_y(
            s.y.data && IsPlain(s.y) &&
            !(s.spec.op.kind == CellKind::kLstm && s.matrices.directions[0].second.panel_count())) {
    const size_t n = plan.group_rows;
    rows = carver.Take<Row>(n);
    first_live = carver.Take<size_t>(s.mask.data ? n : 0);
    y_rows = carver.Take<T*>(n);
    for (size_t i = 0; i < 3; ++i) {
      h[i] = carver.Take<T>(n, state_stride);
      h_rows[i] = carver.Take<const void*>(n);
    }
    cell = carver.Take<T>(n, state_stride);
    projected[0] = carver.Take<T>(plan.chunk_rows, projected_stride);
    projected[1] = carver.Take<T>(plan.project_ahead ? plan.chunk_rows : 0, projected_stride);
    parts = carver.Take<TeamMember::Part>(plan.parts > 1 ? plan.parts : 0);
  }

  // Which job this is; several may use one object in turn.
  void Select(size_t job, const Schedule& plan) {
    direction = job & (s.spec.directions - 1);
    const size_t group = job >> (s.spec.directions - 1);
    reversed = s.spec.IsReversed(direction);
    // Ragged rows are dealt out in turn, to even the work. Others stay together, so that two
    // threads do not write to one cache line.
    const size_t share = s.rows / plan.groups, extra = s.rows % plan.groups;
    row_count = share + (group < extra);
    first_row = s.ragged ? group : group * share + std::min(group, extra);
    y_step = (reversed ? -1 : 1) * s.y.strides[kSteps];
  }

  void Begin(const Schedule& plan) {
    for (size_t r = 0; r < row_count; ++r) {
      rows[r] = s.ragged ? s.ragged[first_row + r * plan.groups]
                         : Row{uint32_t(first_row + r), uint32_t(s.steps)};
      for (size_t i = 0; i < 3; ++i) h_rows[i][r] = h[i] + r * state_stride;
      ReadState(s.h0, r, sizes.state, h[0]);
      if (s.spec.op.kind == CellKind::kLstm) ReadState(s.c0, r, sizes.hidden, cell);
      if (gates_write_y && rows[r].length) y_rows[r] = reinterpret_cast<T*>(At(s.y, 0, r));
      if (s.mask.data) {
        size_t& step = first_live[r] = 0;
        while (step < rows[r].length && !IsLive(step, r)) ++step;
      }
    }
    for (size_t p = 0; plan.parts > 1 && p < plan.parts; ++p) new (parts + p) TeamMember::Part;
  }

  void End() {
    T* zeros = h[2];
    if (row_count && rows[row_count - 1].length < std::max<size_t>(s.steps, 1)) {
      std::fill_n(zeros, state_stride, T{0});
    }
    for (size_t r = 0; r < row_count; ++r) {
      const size_t length = rows[r].length, at = r * state_stride;
      const bool kept = length || s.spec.empty_rows_keep_state;
      Write(kept ? h[length & 1] + at : zeros, sizes.state, s.h, 0, r);
      Write(kept ? cell + at : zeros, sizes.hidden, s.c, 0, r);
      for (size_t t = length; s.y.data && t < s.steps; ++t) Write(zeros, sizes.state, s.y, t, r);
    }
  }

  size_t steps() const { return row_count ? rows[0].length : 0; }

  // How many rows run `step`, given that no more than `bound` do.
  size_t RowsAt(size_t step, size_t bound) const {
    while (bound && rows[bound - 1].length <= step) --bound;
    return bound;
  }

  size_t Time(size_t step, size_t r) const { return reversed ? rows[r].length - 1 - step : step; }

  std::byte* At(const Strided& tensor, size_t step, size_t r) const {
    return tensor.At(Time(step, r), direction, rows[r].index, element_bytes);
  }

  bool IsLive(size_t step, size_t r) const {
    return *s.mask.At(Time(step, r), 0, rows[r].index, 1) != std::byte{0};
  }

  // What the gates kernel leaves undone in columns [begin, end) of a step: masked rows, and a Y
  // that it cannot write itself.
  void CompleteStep(size_t step, size_t active, size_t begin, size_t end) const {
    if (!s.mask.data && (gates_write_y || !s.y.data)) return;
    end = std::min(end, sizes.state);
    for (size_t r = 0; r < active && begin < end; ++r) {
      const size_t at = r * state_stride + begin;
      const bool live = !s.mask.data || IsLive(step, r);
      T* next = h[(step + 1) & 1] + at;
      if (!live) {
        const bool zero = s.spec.masked_output == MaskedOutput::kZero ||
                          (s.spec.masked_output == MaskedOutput::kPrevious && step < first_live[r]);
        // The output passes through `next` on its way to being the held state.
        if (zero) std::fill(next, next + (end - begin), T{0});
        if (zero) WriteY(next, step, r, begin, end);
        std::copy_n(h[step & 1] + at, end - begin, next);
        if (zero) continue;
      }
      if (!live || !gates_write_y) WriteY(next, step, r, begin, end);
    }
  }

  const Sequence<T>& s;
  const Sizes sizes;
  const size_t lanes;
  const size_t state_stride;
  const size_t projected_stride;
  const size_t element_bytes;
  const bool gates_write_y;

  size_t direction = 0;
  size_t first_row = 0;
  bool reversed = false;
  size_t row_count = 0;
  ptrdiff_t y_step = 0;

  Row* rows;
  size_t* first_live;
  T** y_rows;
  T* h[3];  // step k reads h[k & 1] and writes the other; h[2] feeds a step's second product
  const void** h_rows[3];
  T* cell;
  T* projected[2];
  TeamMember::Part* parts;

 private:
  // Small cells spend much of a call here, so the usual case is a bare copy.
  bool IsPlain(const Strided& tensor) const {
    return s.type == kDataTypeOf<T> && tensor.strides[kFeatures] == 1;
  }

  // The lanes past `count` are left as they are: they are computed on but never read.
  void ReadState(const Strided& from, size_t r, size_t count, T* state) const {
    T* row = state + r * state_stride;
    if (!from.data) return void(std::fill_n(row, count, T{0}));
    const std::byte* values = from.At(0, direction, rows[r].index, element_bytes);
    if (IsPlain(from)) return void(std::memcpy(row, values, count * sizeof(T)));
    ReadValues(s.type, values, from.strides[kFeatures], count, row);
  }

  void Write(const T* values, size_t count, const Strided& to, size_t time, size_t r) const {
    if (!to.data) return;
    std::byte* place = to.At(time, direction, rows[r].index, element_bytes);
    if (IsPlain(to)) return void(std::memcpy(place, values, count * sizeof(T)));
    WriteValues(values, count, s.type, place, to.strides[kFeatures]);
  }

  void WriteY(const T* values, size_t step, size_t r, size_t begin, size_t end) const {
    if (!s.y.data) return;
    const int64_t stride = s.y.strides[kFeatures];
    WriteValues(values, end - begin, s.type,
                At(s.y, step, r) + int64_t(begin * element_bytes) * stride, stride);
  }
};

}  // namespace ort_recurrent
