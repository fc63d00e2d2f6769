// The kernels of matrix products.
#include "program/run/products.h"

#include <utility>

namespace ort_recurrent::program {
namespace {

using Loop = Nest::Loop;
using kernels::Contraction;

// The lists of rows and of terms stay with the plan.
constexpr size_t kMaxListedRows = 4096;

// Takes loops from the nest for as long as they suit, and lists their rows. `addend` is the
// operand that their third offset is for.
template <class Suits>
std::vector<Contraction::Row> TakeRows(Nest& nest, size_t addend, Suits suits) {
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
                              row.addend + iteration * s[addend], 0};
    });
  }
}

std::vector<Contraction::Term> TermsOf(const Task& task, const RealSizes& real) {
  const View &a = task.operands[1], &b = task.operands[2];
  std::vector<Contraction::Term> terms(1);
  for (size_t axis = a.rank(); axis-- > task.loop_axes;) {
    RepeatTerms(terms, real(a.dims[axis]), real(a.strides[axis]), real(b.strides[axis]));
  }
  return terms;
}

}  // namespace

Kernel MakeKernel(const Contracting& contracting, KernelRequest& request) {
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
  int64_t panel_stride = is_in_panels ? real(b.strides[b.rank() - 2]) : Lanes();
  int64_t out_panel_stride = Lanes();
  if (!is_in_panels && addend != Contraction::kByColumn && columns == Lanes()) {
    // Where only b changes, each iteration is a panel of it.
    const Loop panels = request.nest.TakeLongest(
        [](const Loop& loop) { return loop.strides[1] == 0 && loop.strides[3] == 0; });
    columns *= panels.count;
    out_panel_stride = panels.strides[0];
    panel_stride = panels.strides[2];
  } else if (!is_in_panels && addend != Contraction::kByColumn) {
    // An image's next line may go on where this one ends.
    columns *= request.nest
                   .Take([&](const Loop& loop) {
                     const auto& s = loop.strides;
                     return s[0] == columns && s[1] == 0 && s[2] == columns && s[3] == 0;
                   })
                   .count;
  }
  auto rows =
      TakeRows(request.nest, 3, [](const Loop& loop, const auto&) { return loop.strides[2] == 0; });
  auto terms = TermsOf(task, real);
  request.routine.kept_bytes += rows.size() * sizeof(rows[0]) + terms.size() * sizeof(terms[0]);

  Contraction contraction{rows.data(),      rows.size(),     terms.data(),
                          terms.size(),     size_t(columns), panel_stride,
                          out_panel_stride, addend,          task.epilogue};
  if (real(task.operands[1].strides.back()) == 1) contraction.bands = contracting.bands;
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
  const Loop each = request.nest.TakeLongest(Nest::Any, Lanes());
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
  auto rows = TakeRows(request.nest, 2, [](const Loop& loop, const auto& so_far) {
    return loop.strides[0] > 0 &&
           (so_far.size() == 1 || loop.strides[0] == so_far[1].out * int64_t(so_far.size()));
  });
  const Matrix<float>& matrix = *product.matrix;
  const size_t at_once = CeilDiv(rows.size(), CeilDiv(rows.size(), kRowsAtOnce));
  request.NeedWorkspace(at_once * matrix.prepared_row_bytes());
  request.routine.kept_bytes += rows.size() * sizeof(rows[0]);
  const PanelSplitter splitter(request, at_once, matrix.panel_count(), matrix.depth(),
                               product.next);
  const size_t out_stride = rows.size() > 1 ? size_t(rows[1].out) : 0;
  const int64_t quantization_stride =
      product.levels ? request.real(request.task.operands[2].strides.back()) : 0;
  return [&matrix, &bias = *product.bias, rows = std::move(rows), at_once, out_stride, splitter,
          levels = product.levels, next = product.next, quantization_stride,
          epilogue = request.task.epilogue](kernels::Operands operands, RunContext& context) {
    const void* batch[kRowsAtOnce];
    for (size_t first = 0; first < rows.size(); first += at_once) {
      const size_t count = std::min(at_once, rows.size() - first);
      for (size_t i = 0; i < count; ++i) {
        const float* const row = static_cast<const float*>(operands[1]) + rows[first + i].a;
        batch[i] = row;
        if (!levels) continue;
        const float* const own = static_cast<const float*>(operands[2]) + rows[first + i].addend;
        batch[i] = levels->Prepare(row, {own[0], own[quantization_stride]},
                                   context.workspace + i * matrix.prepared_row_bytes());
      }
      if (!levels) matrix.Prepare(batch, count, batch, context.workspace);
      splitter.Run(context, [&](kernels::Panels panels) {
        const size_t column = panels.first * matrix.lanes();
        matrix.Multiply(batch, count, panels.first, panels.count,
                        bias.empty() ? nullptr : &bias[column],
                        static_cast<float*>(operands[0]) + rows[first].out + column, out_stride,
                        panels.backwards, epilogue, next);
      });
    }
  };
}

}  // namespace ort_recurrent::program
