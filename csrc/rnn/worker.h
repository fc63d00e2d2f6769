// One thread's walk through a job: project a chunk of inputs, then take the chunk's steps.
#pragma once

#include "rnn/job.h"

namespace ort_recurrent {

template <class T>
class Worker {
 public:
  Worker(const Job<T>& job, const Schedule& plan, Carver& carver)
      : job_(job),
        s_(job.s),
        plan_(plan),
        gates_(s_.spec.gates()),
        units_(s_.matrices.directions[0].input.panel_count() / gates_),
        recurrent_stride_(PaddedStride<T>(plan.block_units * gates_ * job.lanes)),
        converts_x_(s_.type != kDataTypeOf<T> || s_.x.strides[kFeatures] != 1) {
    const auto& m = s_.matrices.directions[0];
    const size_t x_rows = plan.chunk_rows, n = plan.group_rows;
    x_rows_ = carver.Take<const void*>(x_rows);
    x_converted_ = carver.Take<T>(converts_x_ ? x_rows : 0, PaddedStride<T>(job.sizes.inputs));
    x_prepared_ = carver.Take<std::byte>(x_rows, m.input.prepared_row_bytes());
    h_rows_ = carver.Take<const void*>(n);
    h_prepared_ = carver.Take<std::byte>(
        n, std::max(m.recurrent.prepared_row_bytes(), m.second.prepared_row_bytes()));
    recurrent_ = carver.Take<T>(n, recurrent_stride_);
    live_ = carver.Take<uint8_t>(s_.mask.data ? n : 0);
  }

  void Run(size_t member) {
    Configure();
    TeamMember team(job_.parts, plan_.parts, member, !plan_.project_ahead);
    if (!plan_.project_ahead) {
      for (Chunk chunk = ChunkAfter({}); chunk.rows; chunk = ChunkAfter(chunk)) {
        TakeSteps(chunk, team, plan_.parts, !s_.is_projected);
      }
      return;
    }
    TeamMember alone(nullptr, 1, 0, false);
    Chunk ready{};
    do {
      const Chunk next = ChunkAfter(ready);
      team.RunPhase(false, [&](size_t part) {
        if (part == 0) return TakeSteps(ready, alone, 1, false);
        const auto share = [&](size_t count) { return Share(count, part - 1, plan_.parts - 1); };
        if (plan_.projects_by_rows) return Project(next, share(next.rows), {0, units_}, false);
        Project(next, share(units_), false);
      });
      ready = next;
    } while (ready.rows);
  }

 private:
  using GateStage = kernels::GateStage;
  using GatesKernel = void (*)(const kernels::Gates<T>&);

  // Steps [begin, end), whose rows, step after step, are projected together.
  struct Chunk {
    size_t begin, end;
    size_t rows;
    size_t number;
  };

  struct Range {
    size_t begin, end;
  };

  struct Step {
    size_t index;
    size_t rows;
    const T* projected;
    bool backwards;
  };

  static Range Share(size_t count, size_t part, size_t parts) {
    return parts == 1 ? Range{0, count} : Range{count * part / parts, count * (part + 1) / parts};
  }

  static const T* From(const std::vector<T>& values, size_t column) {
    return values.empty() ? nullptr : values.data() + column;
  }

  void Configure() {
    const size_t d = job_.direction;
    matrices_ = &s_.matrices.directions[d];
    vectors_ = &s_.vectors.directions[d];
    const kernels::CellKernels<T>& cell =
        kernels::CellKernelsOf<T>(kernels::TargetFor(job_.sizes.hidden));
    const bool usual = s_.spec.usual_activations[d] && vectors_->peepholes.empty();
    const GatesKernel* table =
        usual ? cell.usual_gates[s_.spec.options[d].clips_nan] : cell.general_gates;
    const GateStage stage = s_.spec.first_stage();
    first_gates_ = table[size_t(stage)];
    second_gates_ =
        stage == GateStage::kGruReset ? table[size_t(GateStage::kGruCandidate)] : nullptr;
    gathered_chunk_ = 0;
    args_ = {};
    args_.options = &s_.spec.options[d];
    args_.projected_stride = s_.is_projected ? s_.projected_stride : job_.projected_stride;
    args_.recurrent = recurrent_;
    args_.recurrent_stride = recurrent_stride_;
    args_.cell = job_.cell;
    args_.state_stride = job_.state_stride;
    args_.peepholes = From(vectors_->peepholes, 0);
    args_.hidden = job_.sizes.hidden;
    args_.live = s_.mask.data ? live_ : nullptr;
  }

  Chunk ChunkAfter(const Chunk& last) const {
    Chunk chunk{last.end, last.end, 0, last.number + 1};
    for (size_t rows = job_.row_count; chunk.end < job_.steps(); ++chunk.end) {
      rows = job_.RowsAt(chunk.end, rows);
      if (chunk.rows + rows > plan_.chunk_rows) break;
      chunk.rows += rows;
    }
    return chunk;
  }

  T* ProjectionOf(const Chunk& chunk) const {
    return job_.projected[plan_.project_ahead ? chunk.number & 1 : 0];
  }

  void GatherInputs(const Chunk& chunk) {
    const size_t inputs = job_.sizes.inputs;
    size_t count = 0;
    for (size_t step = chunk.begin, rows = job_.row_count; step < chunk.end; ++step) {
      rows = job_.RowsAt(step, rows);
      for (size_t r = 0; r < rows; ++r, ++count) {
        x_rows_[count] = job_.At(s_.x, step, r);
        if (!converts_x_) continue;
        T* converted = x_converted_ + count * PaddedStride<T>(inputs);
        ReadValues(s_.type, x_rows_[count], s_.x.strides[kFeatures], inputs, converted);
        x_rows_[count] = converted;
      }
    }
    matrices_->input.Prepare(x_rows_, count, x_rows_, x_prepared_);
    gathered_chunk_ = chunk.number;
  }

  void Project(const Chunk& chunk, Range units, bool backwards) {
    Project(chunk, {0, chunk.rows}, units, backwards);
  }

  void Project(const Chunk& chunk, Range rows, Range units, bool backwards) {
    if (rows.begin == rows.end) return;
    if (gathered_chunk_ != chunk.number) GatherInputs(chunk);
    const size_t first = units.begin * gates_, column = first * job_.lanes;
    T* const products = ProjectionOf(chunk) + rows.begin * job_.projected_stride + column;
    matrices_->Project(x_rows_ + rows.begin, rows.end - rows.begin, first,
                       (units.end - units.begin) * gates_, From(vectors_->input_bias, column),
                       products, job_.projected_stride, backwards);
  }

  // Each part projects its own units, so their products never leave its core.
  void TakeSteps(const Chunk& chunk, TeamMember& team, size_t parts, bool project) {
    const bool two_products = matrices_->second.panel_count() > 0;
    const T* projected =
        s_.is_projected ? s_.projected + job_.first_row * s_.projected_stride : ProjectionOf(chunk);
    Step step{chunk.begin, job_.row_count, projected, false};
    for (; step.index < chunk.end; ++step.index) {
      step.rows = job_.RowsAt(step.index, step.rows);
      step.backwards = (step.index & 1) != s_.start_backwards;
      team.RunPhase(step.backwards, [&](size_t part) {
        const Range units = Share(units_, part, parts);
        // A lone step reads W and R block by block, so that its reverse finds both in the cache.
        const bool lone = chunk.end - chunk.begin == 1;
        if (project && !lone && step.index == chunk.begin) Project(chunk, units, false);
        RunGates(step, units, matrices_->recurrent, step.index & 1, first_gates_, !two_products,
                 project && lone ? &chunk : nullptr);
      });
      if (two_products) {
        team.RunPhase(step.backwards, [&](size_t part) {
          const Range panels = Share(matrices_->second.panel_count(), part, parts);
          if (second_gates_) {
            RunGates(step, panels, matrices_->second, 2, second_gates_, true, nullptr);
          } else {
            ProjectOutput(step, panels);
          }
        });
      }
      step.projected += step.rows * args_.projected_stride;
    }
  }

  // Multiplies h[source] by `matrix` and applies `gates`, a block of units at a time.
  void RunGates(const Step& step, Range units, const Matrix<T>& matrix, size_t source,
                GatesKernel gates, bool ends_step, const Chunk* to_project) {
    const size_t lanes = job_.lanes, panels = !second_gates_ ? gates_ : ends_step ? 1 : 2;
    const void* const* rows = matrix.Prepare(job_.h_rows[source], step.rows, h_rows_, h_prepared_);
    for (size_t r = 0; args_.live && r < step.rows; ++r) live_[r] = job_.IsLive(step.index, r);
    args_.rows = step.rows;
    args_.h = job_.h[step.index & 1];
    args_.h_next = job_.h[ends_step ? (step.index + 1) & 1 : 2];
    args_.y = ends_step && job_.gates_write_y ? job_.y_rows : nullptr;
    args_.y_offset = ptrdiff_t(step.index) * job_.y_step;
    for (size_t done = units.begin; done < units.end; done += args_.units) {
      args_.units = std::min(plan_.block_units, units.end - done);
      const size_t first = step.backwards ? units.begin + units.end - done - args_.units : done;
      if (to_project) Project(*to_project, {first, first + args_.units}, step.backwards);
      matrix.Multiply(rows, step.rows, first * panels, args_.units * panels,
                      From(vectors_->recurrent_bias, first * panels * lanes), recurrent_,
                      recurrent_stride_, step.backwards);
      args_.first_unit = first;
      args_.projected = step.projected + first * gates_ * lanes;
      gates(args_);
    }
    if (ends_step) job_.CompleteStep(step.index, step.rows, units.begin * lanes, units.end * lanes);
  }

  void ProjectOutput(const Step& step, Range panels) {
    const Matrix<T>& matrix = matrices_->second;
    const size_t begin = panels.begin * job_.lanes;
    matrix.Multiply(matrix.Prepare(job_.h_rows[2], step.rows, h_rows_, h_prepared_), step.rows,
                    panels.begin, panels.end - panels.begin, nullptr,
                    job_.h[(step.index + 1) & 1] + begin, job_.state_stride, step.backwards);
    job_.CompleteStep(step.index, step.rows, begin, panels.end * job_.lanes);
  }

  const Job<T>& job_;
  const Sequence<T>& s_;
  const Schedule& plan_;
  const size_t gates_;
  const size_t units_;
  const size_t recurrent_stride_;
  const bool converts_x_;

  const void** x_rows_;
  T* x_converted_;
  std::byte* x_prepared_;
  const void** h_rows_;
  std::byte* h_prepared_;
  T* recurrent_;
  uint8_t* live_;

  const typename Matrices<T>::Direction* matrices_ = nullptr;
  const typename Vectors<T>::Direction* vectors_ = nullptr;
  GatesKernel first_gates_ = nullptr;
  GatesKernel second_gates_ = nullptr;
  size_t gathered_chunk_ = 0;
  kernels::Gates<T> args_;
};

}  // namespace ort_recurrent
