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

template <class T>
struct Table {
  Ints shape;
  std::vector<T> values;
};

// Takes the last operand, which must be a constant.
template <class T, DataType kType, size_t kRank>
void LoadTable(Instruction& instruction, const Attributes&, std::span<const Tensor> constants) {
  const Tensor table = ConstantOperand(instruction, 2, constants);
  if (table.type != kType || table.dims.size() != kRank) {
    Fail("operand 2 must be ", ToString(kType), " of rank ", kRank, ", but is ",
         ToString(table.type), " of shape ", ToString(table.dims));
  }
  const T* const values = static_cast<const T*>(table.data);
  instruction.packed = std::make_shared<const Table<T>>(
      Table<T>{{table.dims.begin(), table.dims.end()}, {values, values + CountOf(table.dims)}});
  instruction.operands.resize(2);
}

// Beside an infinity no finite term counts, and of each weight only the sign does.
void MultiplyBySigns(const Table<int8_t>& signs, std::span<const float> x, std::span<float> out) {
  std::ranges::fill(out, 0);
  for (size_t i = 0; i < x.size(); ++i) {
    if (std::isfinite(x[i])) continue;
    for (size_t row = 0; row < out.size(); ++row)
      out[row] += x[i] * signs.values[row * x.size() + i];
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

struct Fourier {
  void operator()(std::span<const float> samples, std::span<float> out) const {
    const size_t n = window->size();
    // ORT takes any other length by a convolution, which leaves nothing but NaN.
    if (!std::has_single_bit(n)) return void(std::ranges::fill(out, NAN));
    std::vector<Complex> x(n);
    for (size_t i = 0; i < std::min(samples.size() / input_parts, n); ++i) {
      // ORT multiplies by a complex 1, which gives an infinity a NaN for its other part.
      const float* const sample = &samples[i * input_parts];
      x[i] = input_parts == 1 ? Complex(1) * sample[0] : Complex(1) * Complex(sample[0], sample[1]);
      x[i] *= (*window)[i];
      // Half of a spectrum stands for all of it.
      if (output_parts == 1 && i > 0 && 2 * i < n) x[n - i] = std::conj(x[i]);
    }
    const std::vector<Complex> y = Transformed(x, is_inverse ? 1 : -1);
    for (size_t i = 0; i < out.size(); ++i) {
      const Complex bin = y[i / output_parts];
      out[i] = (i % output_parts ? bin.imag() : bin.real()) / (is_inverse ? float(n) : 1);
    }
  }

  const std::vector<float>* window;
  size_t input_parts, output_parts;
  bool is_inverse;
};

// The operands are the estimate [..., count] and the frames [..., samples].
void EmitRepair(Lowering& l, Repairing repairing) {
  const View x = l.WholeFloats(1);
  const size_t loops = l.Operand(0).rank() - 1;
  const View estimate = l.builder.WithContiguous(l.WholeFloats(0), loops);
  if (x.rank() != estimate.rank() || x.WithoutAxis(loops).dims != estimate.WithoutAxis(loops).dims)
    Fail("frames of shape ", ToString(x.dims), " do not fit shape ", ToString(estimate.dims));
  const View out = l.builder.Allocate(estimate.dims, PlainOrder(estimate.rank()));
  l.builder.Emit({std::move(repairing), {out, estimate, x}, loops});
  l.Define(out);
}

int64_t LastSize(const Lowering& l, size_t operand) {
  const Sizes& shape = l.Operand(operand).shape;
  return shape[AxisOf(shape, -1)].Pinned();
}

void LowerRepairProduct(Lowering& l) {
  const auto& signs = l.Packed<Table<int8_t>>();
  if (signs.shape != Ints{LastSize(l, 0), LastSize(l, 1)})
    Fail("signs of shape ", ToString(signs.shape), " do not fit its other operands");
  EmitRepair(l, {std::bind_front(MultiplyBySigns, std::cref(signs))});
}

void LowerRepairFourier(Lowering& l) {
  const auto& window = l.Packed<Table<float>>();
  const int64_t in = l.IntegerWithin(0, 1, 2), out = l.IntegerWithin(1, 1, 2);
  if (LastSize(l, 0) > out * window.shape[0] || LastSize(l, 1) % in)
    Fail("a window of shape ", ToString(window.shape), " does not fit its other operands");
  EmitRepair(l, {Fourier{&window.values, size_t(in), size_t(out), l.IntegerWithin(2, 0, 1) == 1}});
}

constexpr Opcode kOpcodes[] = {
    {"RepairProduct", 3, 3, LowerRepairProduct, false, LoadTable<int8_t, DataType::kInt8, 2>},
    {"RepairFourier", 3, 3, LowerRepairFourier, false, LoadTable<float, DataType::kFloat32, 1>},
};

}  // namespace

std::optional<Opcode> RepairOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
