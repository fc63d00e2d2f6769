// The kernel of a convolution whose windows hang over the edges.
#include <utility>

#include "program/run/products.h"
#include "program/run/windows.h"

namespace ort_recurrent::program {
namespace {

using kernels::Contraction;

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
    Contraction product{rows,          0,
                        terms_.data(), terms_.size(),
                        columns_,      panel_stride_,
                        Lanes(),       Contraction::kByColumn,
                        epilogue_,     {zeros_.data(), zeros_.size()}};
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

}  // namespace ort_recurrent::program
