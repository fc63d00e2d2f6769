// The kernels of products and of recurrent layers. With too few rows for the planner to share in
// blocks, they share their columns among the threads.
#include <utility>

#include "program/run/windows.h"
#include "rnn/driver.h"

namespace ort_recurrent::program {
namespace {

using Loop = Nest::Loop;
using kernels::Contraction;

// Enough rows to hide the fetching of the weights, and few enough to stay in L2 beside them.
constexpr size_t kRowsAtOnce = cost::kRowsForMemory;
// The lists of rows and of terms stay with the plan.
constexpr size_t kMaxListedRows = 4096;

// Shares the panels of one product among threads.
class PanelSplitter {
 public:
  PanelSplitter() = default;
  PanelSplitter(const KernelRequest& request, size_t rows, size_t panels, size_t depth)
      : panels_(panels) {
    // With few rows, the time goes to reading the weights.
    const double work = double(std::max<size_t>(rows, 4) * panels) * double(depth);
    const double most = request.has_pool ? double(std::min(CeilDiv(panels, 4), MostWorkers())) : 1;
    wanted_ = size_t(std::max(1.0, std::min(work / cost::kMultiplyAddsPerProductWorker, most)));
    workers_ = std::min(wanted_, request.threads);
  }

  template <class Multiply>
  void Run(const RunContext& context, const Multiply& multiply) const {
    if (wanted_ == 1 || !context.pool)
      return multiply(kernels::Panels{0, panels_, context.backwards});
    context.pool_size->Run(*context.pool, workers_, wanted_, [&](size_t i) {
      const size_t first = panels_ * i / workers_;
      multiply(kernels::Panels{first, panels_ * (i + 1) / workers_ - first, context.backwards});
    });
  }

 private:
  size_t panels_ = 0;
  size_t wanted_ = 1;
  size_t workers_ = 1;
};

// Makes the list that of an outer loop around it. `shifted` moves an entry on by so many
// iterations.
template <class Entry, class Shift>
void Repeat(std::vector<Entry>& list, int64_t count, Shift shifted) {
  const size_t size = list.size();
  list.resize(size * size_t(count));
  for (int64_t iteration = 1; iteration < count; ++iteration) {
    for (size_t i = 0; i < size; ++i)
      list[size_t(iteration) * size + i] = shifted(list[i], iteration);
  }
}

// Takes loops from the nest for as long as they suit, and lists their rows.
template <class Suits>
std::vector<Contraction::Row> TakeRows(Nest& nest, Suits suits) {
  std::vector<Contraction::Row> rows(1);
  while (true) {
    const Loop loop = nest.Take([&](const Loop& each) {
      return suits(each, rows) &&
             (rows.size() == 1 || rows.size() * size_t(each.count) <= kMaxListedRows);
    });
    if (loop.count == 1) return rows;
    Repeat(rows, loop.count, [&](Contraction::Row row, int64_t iteration) {
      const auto& s = loop.strides;
      return Contraction::Row{row.out + iteration * s[0], row.a + iteration * s[1],
                              row.addend + iteration * s[3], 0};
    });
  }
}

void RepeatTerms(std::vector<Contraction::Term>& terms, int64_t count, int64_t a_stride,
                 int64_t b_stride) {
  Repeat(terms, count, [&](Contraction::Term term, int64_t iteration) {
    return Contraction::Term{term.a + iteration * a_stride, term.b + iteration * b_stride};
  });
}

std::vector<Contraction::Term> TermsOf(const Task& task, const RealSizes& real) {
  const View &a = task.operands[1], &b = task.operands[2];
  std::vector<Contraction::Term> terms(1);
  for (size_t axis = a.rank(); axis-- > task.loop_axes;) {
    RepeatTerms(terms, real(a.dims[axis]), real(a.strides[axis]), real(b.strides[axis]));
  }
  return terms;
}

void NeedWorkspace(KernelRequest& request, size_t bytes) {
  request.routine.workspace_bytes = std::max(request.routine.workspace_bytes, bytes);
}

// Lists the rows as it goes, since each block of positions meets the edges in its own way.
class Convolver {
 public:
  Convolver(const Convolving& convolving, KernelRequest& request)
      : windows_(convolving.windows, request),
        columns_(size_t(request.real(request.task.operands[0].dims.back()))),
        epilogue_(request.task.epilogue) {
    const RealSizes& real = request.real;
    const View& x = request.task.operands[1];
    // [taps, taps, inputs, panels, lanes]
    const Ints weights = real(SizeSpan(request.task.operands[2].strides).last(5));
    const int64_t inputs = real(x.dims.back());
    terms_.resize(1);
    RepeatTerms(terms_, inputs, 1, weights[2]);
    RepeatTerms(terms_, windows_.across.taps, windows_.across.tap_stride, weights[1]);
    RepeatTerms(terms_, windows_.down.taps, windows_.down.tap_stride, weights[0]);
    panel_stride_ = weights[3];
    zeros_.resize(size_t(inputs));
    for (int64_t tap = 0; tap < windows_.down.taps; ++tap)
      first_of_each_line_ |= Bit(tap * windows_.across.taps);
    const size_t rows = size_t(windows_.positions.count * windows_.repeats.count);
    at_once_ = std::min(kRowsAtOnce, RoundUp(CeilDiv(rows, CeilDiv(rows, kRowsAtOnce)), 6));
    splitter_ = {request, std::min(rows, at_once_), CeilDiv(columns_, size_t(Lanes())),
                 terms_.size()};
    request.routine.kept_bytes += terms_.size() * sizeof(terms_[0]);
  }

  void operator()(kernels::Operands operands, RunContext& context) const {
    Contraction::Row rows[kRowsAtOnce];
    Contraction product{rows,
                        0,
                        terms_.data(),
                        terms_.size(),
                        columns_,
                        panel_stride_,
                        Contraction::kByColumn,
                        epilogue_,
                        {zeros_.data(), zeros_.size()}};
    size_t count = 0;
    const auto multiply = [&] {
      product.row_count = std::exchange(count, 0);
      splitter_.Run(context, [&](kernels::Panels panels) { run_(product, operands, panels); });
    };
    const RealSlide &down = windows_.down, &across = windows_.across;
    const int64_t out_stride = windows_.positions.strides[0];
    // Rows with the same taps come together, so that their tiles leave out the others.
    windows_.ForEachRectangle(operands, [&](const Rectangle& part) {
      const uint64_t outside = TapsOutside(part);
      for (int64_t image = 0; image < part.images; ++image) {
        for (int64_t line = 0; line < part.down.count(); ++line) {
          Contraction::Row row{
              part.out + image * windows_.repeats.strides[0] + line * across.count * out_stride,
              part.x + image * windows_.repeats.strides[1] + line * down.stride, 0, outside};
          for (int64_t column = 0; column < part.across.count(); ++column) {
            rows[count++] = row;
            row.out += out_stride;
            row.a += across.stride;
            if (count == at_once_) multiply();
          }
        }
      }
    });
    if (count) multiply();
  }

 private:
  static uint64_t Bit(int64_t index) { return index < 64 ? uint64_t{1} << index : 0; }
  static uint64_t Bits(int64_t first, int64_t count) { return Bit(first + count) - Bit(first); }

  uint64_t TapsOutside(const Rectangle& part) const {
    const int64_t width = windows_.across.taps;
    const uint64_t inside = Bits(part.across.first_tap, part.across.taps) * first_of_each_line_ &
                            Bits(part.down.first_tap * width, part.down.taps * width);
    return Bits(0, windows_.down.taps * width) & ~inside;
  }

  RealWindows windows_;
  size_t columns_;
  kernels::Epilogue epilogue_;
  std::vector<Contraction::Term> terms_;
  std::vector<float> zeros_;  // one for each input
  size_t at_once_;
  int64_t panel_stride_;
  uint64_t first_of_each_line_ = 0;  // a bit for each of those taps
  PanelSplitter splitter_;
  decltype(kernels::ArrayKernels::contract) run_ = ArrayKernels().contract;
};

}  // namespace

Kernel MakeKernel(const Convolving& convolving, KernelRequest& request) {
  return Convolver(convolving, request);
}

Kernel MakeKernel(const Contracting&, KernelRequest& request) {
  const Task& task = request.task;
  const View& b = task.operands[2];
  const bool is_in_panels = b.rank() == task.operands[1].rank() + 2;
  const RealSizes& real = request.real;
  int64_t columns = real(task.operands[0].dims.back());
  Contraction::Addend addend = Contraction::kNone;
  if (task.operands.size() > 3) {
    const bool moves = columns > 1 && real(task.operands[3].strides.back()) != 0;
    addend = moves ? Contraction::kByColumn : Contraction::kByRow;
  }
  if (!is_in_panels && addend != Contraction::kByColumn) {
    // An image's next line may go on where this one ends.
    columns *= request.nest
                   .Take([&](const Loop& loop) {
                     const auto& s = loop.strides;
                     return s[0] == columns && s[1] == 0 && s[2] == columns && s[3] == 0;
                   })
                   .count;
  }
  auto rows =
      TakeRows(request.nest, [](const Loop& loop, const auto&) { return loop.strides[2] == 0; });
  auto terms = TermsOf(task, real);
  request.routine.kept_bytes += rows.size() * sizeof(rows[0]) + terms.size() * sizeof(terms[0]);

  const Contraction contraction{
      rows.data(),  rows.size(),     terms.data(),
      terms.size(), size_t(columns), is_in_panels ? real(b.strides[b.rank() - 2]) : Lanes(),
      addend,       task.epilogue};
  const PanelSplitter splitter(request, rows.size(), CeilDiv(size_t(columns), size_t(Lanes())),
                               terms.size());
  // The lists keep their addresses when they move.
  const auto lists = std::make_shared<const std::pair<decltype(rows), decltype(terms)>>(
      std::move(rows), std::move(terms));
  return [contraction, splitter, lists, run = ArrayKernels().contract](kernels::Operands operands,
                                                                       RunContext& context) {
    splitter.Run(context, [&](kernels::Panels panels) { run(contraction, operands, panels); });
  };
}

Kernel MakeKernel(const Dotting&, KernelRequest& request) {
  int64_t longest = 1;
  for (const Loop& loop : request.nest.loops) longest = std::max(longest, loop.count);
  const Loop each =
      request.nest.Take([&](const Loop& loop) { return loop.count >= std::min(longest, Lanes()); });
  // The kernel is quicker if its first factor is the one that repeats.
  const size_t a = each.strides[2] == 0 ? 2 : 1, b = 3 - a;
  const size_t depth = size_t(request.real(request.task.operands[1].dims.back()));
  const kernels::Dots dots{size_t(each.count), depth, each.strides[0], each.strides[a],
                           each.strides[b]};
  return [dots, a, b, run = ArrayKernels().dots](kernels::Operands operands, RunContext&) {
    void* const ordered[] = {operands[0], operands[a], operands[b]};
    run(dots, ordered);
  };
}

Kernel MakeKernel(const Multiplying& product, KernelRequest& request) {
  // The rows of x may lie anywhere, but those of the result must be evenly spaced.
  auto rows = TakeRows(request.nest, [](const Loop& loop, const auto& so_far) {
    return loop.strides[0] > 0 &&
           (so_far.size() == 1 || loop.strides[0] == so_far[1].out * int64_t(so_far.size()));
  });
  const Matrix<float>& matrix = *product.matrix;
  const size_t at_once = CeilDiv(rows.size(), CeilDiv(rows.size(), kRowsAtOnce));
  NeedWorkspace(request, at_once * matrix.prepared_row_bytes());
  request.routine.kept_bytes += rows.size() * sizeof(rows[0]);
  const PanelSplitter splitter(request, at_once, matrix.panel_count(), matrix.depth());
  const size_t out_stride = rows.size() > 1 ? size_t(rows[1].out) : 0;
  return [&matrix, &bias = *product.bias, rows = std::move(rows), at_once, out_stride, splitter,
          epilogue = request.task.epilogue](kernels::Operands operands, RunContext& context) {
    const void* batch[kRowsAtOnce];
    for (size_t first = 0; first < rows.size(); first += at_once) {
      const size_t count = std::min(at_once, rows.size() - first);
      for (size_t i = 0; i < count; ++i)
        batch[i] = static_cast<const float*>(operands[1]) + rows[first + i].a;
      matrix.Prepare(batch, count, batch, context.workspace);
      splitter.Run(context, [&](kernels::Panels panels) {
        const size_t column = panels.first * matrix.lanes();
        matrix.Multiply(batch, count, panels.first, panels.count,
                        bias.empty() ? nullptr : &bias[column],
                        static_cast<float*>(operands[0]) + rows[first].out + column, out_stride,
                        panels.backwards, epilogue);
      });
    }
  };
}

Kernel MakeKernel(const Recurring& layer, KernelRequest& request) {
  const Task& task = request.task;
  const Loop rows = request.nest.TakeRows();
  Sequence<float> planned = *layer.sequence;
  planned.rows = size_t(rows.count);
  planned.steps = size_t(request.real(layer.steps));
  for (size_t i = 0; i < task.operands.size(); ++i) {
    const Ints own = request.real(SizeSpan(task.operands[i].strides).subspan(task.loop_axes));
    // Lowering has made the inputs' features contiguous, but a result lies as its layout says.
    const int64_t by_feature = task.operands[i].dims.back().sample() > 1 ? own[2] : 1;
    if (layer.roles[i]) {
      (planned.*layer.roles[i]).strides = {own[0], own[1], rows.strides[i], by_feature};
    }
    if (!layer.roles[i]) planned.projected_stride = size_t(rows.strides[i]);
  }
  const Schedule schedule = MakeSchedule(planned, request.threads);
  NeedWorkspace(request, ScratchBytes(planned, schedule));
  return [planned, schedule, roles = layer.roles](kernels::Operands operands, RunContext& context) {
    Sequence<float> s = planned;
    for (size_t i = 0; i < roles.size(); ++i) {
      if (roles[i]) (s.*roles[i]).data = static_cast<std::byte*>(operands[i]);
      if (!roles[i]) s.projected = static_cast<const float*>(operands[i]);
    }
    s.start_backwards = context.backwards;
    RunSequence(s, schedule, context.workspace, context.pool, context.pool_size);
  };
}

}  // namespace ort_recurrent::program
