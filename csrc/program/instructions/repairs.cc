// A Fourier transform is computed as two small products, in which an infinity meets other zeros
// than it does in ORT, and so gives NaN in other bins. These instructions pass each finite spectrum
// on, and compute any other again as ORT does.
#include <bit>
#include <cmath>
#include <complex>
#include <numbers>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

using Complex = std::complex<float>;

void MultiplyDirectly(const Repairing::Frame& frame) {
  for (int64_t row = 0; row < frame.count; ++row) {
    float sum = 0;
    for (int64_t i = 0; i < frame.samples; ++i) {
      sum += frame.Sample(i) * frame.table[row * frame.samples + i];
    }
    frame.out[row] = sum;
  }
}

// Radix 2, decimating in time. `sign` is that of the exponent.
std::vector<Complex> Transformed(const std::vector<Complex>& x, float sign) {
  const size_t n = x.size();
  if (n == 1) return x;
  std::vector<Complex> halves[2];
  for (size_t i = 0; i < n; ++i) halves[i % 2].push_back(x[i]);
  for (std::vector<Complex>& half : halves) half = Transformed(half, sign);
  std::vector<Complex> y(n);
  for (size_t k = 0; k < n; ++k) {
    const float angle = sign * 2 * std::numbers::pi_v<float> / float(n) * float(k);
    const Complex root(std::cos(angle), std::sin(angle));
    y[k] = halves[0][k % (n / 2)] + root * halves[1][k % (n / 2)];
  }
  return y;
}

// The table is the window. A sample has kIn parts, and a result kOut.
template <int64_t kIn, int64_t kOut, bool kInverse>
void TransformDirectly(const Repairing::Frame& frame) {
  const int64_t n = frame.table_size, given = frame.samples / kIn;
  // ORT takes any other length by a convolution, which leaves nothing but NaN.
  if (!std::has_single_bit(uint64_t(n))) return void(std::fill_n(frame.out, frame.count, NAN));
  std::vector<Complex> x(size_t(n), 0);
  for (int64_t i = 0; i < std::min(given, n); ++i) {
    // ORT multiplies by a complex 1, which gives an infinity a NaN for its other part.
    const float real = frame.Sample(i * kIn);
    const Complex sample = kIn == 1 ? Complex(1) * real : Complex(1) * Complex(real, frame.Sample(i * kIn + 1));
    x[size_t(i)] = sample * frame.table[i];
    // Half of a spectrum stands for all of it.
    if (kOut == 1 && i > 0 && 2 * i < n) x[size_t(n - i)] = std::conj(x[size_t(i)]);
  }
  const std::vector<Complex> y = Transformed(x, kInverse ? 1 : -1);
  for (int64_t i = 0; i < frame.count; ++i) {
    const Complex bin = y[size_t(i / kOut)];
    frame.out[i] = (i % kOut ? bin.imag() : bin.real()) / (kInverse ? float(n) : 1);
  }
}

// The operands are the estimate [..., count], the frames [..., samples] and a table.
void EmitRepair(Lowering& l, Repairing repairing) {
  const View x = l.WholeFloats(1);
  View estimate = l.WholeFloats(0), table = l.WholeFloats(2);
  const size_t loops = estimate.rank() - 1;
  if (x.rank() != estimate.rank() || x.WithoutAxis(loops).dims != estimate.WithoutAxis(loops).dims)
    Fail("frames of shape ", ToString(x.dims), " do not fit shape ", ToString(estimate.dims));
  estimate = l.builder.WithContiguous(estimate, loops);
  const Ints flat = {table.count()};
  if (!table.Reshaped(flat)) table = l.builder.Copied(table, PlainOrder(table.rank()));
  table = l.builder.WithContiguous(*table.Reshaped(flat), 0);
  for (size_t axis = 0; axis < loops; ++axis) table = table.WithAxis(axis, x.dims[axis]);
  const View out = l.builder.Allocate(estimate.dims, PlainOrder(estimate.rank()));
  l.builder.Emit({repairing, {out, estimate, x, table}, loops});
  l.Define(out);
}

int64_t LastSize(const Lowering& l, size_t operand) {
  const Ints& shape = l.Operand(operand).shape;
  return shape[AxisOf(shape, -1)];
}

void LowerRepairProduct(Lowering& l) {
  if (l.Operand(2).shape != Ints{LastSize(l, 0), LastSize(l, 1)})
    Fail("weights of shape ", ToString(l.Operand(2).shape), " do not fit its other operands");
  EmitRepair(l, {MultiplyDirectly});
}

void LowerRepairFourier(Lowering& l) {
  const int64_t in = l.IntegerWithin(0, 1, 2), out = l.IntegerWithin(1, 1, 2);
  const bool is_inverse = l.IntegerWithin(2, 0, 1);
  if (LastSize(l, 0) > out * CountOf(l.Operand(2).shape) || LastSize(l, 1) % in)
    Fail("a window of shape ", ToString(l.Operand(2).shape), " does not fit its other operands");
  if (out == 1) {
    if (in != 2 || !is_inverse) Fail("only the inverse of a complex spectrum may be real");
    return EmitRepair(l, {TransformDirectly<2, 1, true>});
  }
  constexpr Repairing kByPartsAndInverse[2][2] = {
      {{TransformDirectly<1, 2, false>}, {TransformDirectly<1, 2, true>}},
      {{TransformDirectly<2, 2, false>}, {TransformDirectly<2, 2, true>}}};
  EmitRepair(l, kByPartsAndInverse[in - 1][is_inverse]);
}

constexpr Opcode kOpcodes[] = {
    {"RepairProduct", 3, 3, LowerRepairProduct},
    {"RepairFourier", 3, 3, LowerRepairFourier},
};

}  // namespace

std::optional<Opcode> RepairOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
