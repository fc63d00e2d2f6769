// Linear, whose matrix is packed when the model loads, and MatMul.
#include "program/instructions/products.h"

#include <algorithm>

#include "base/cost.h"

namespace ort_recurrent::program {
namespace {

Matrix<float> Packed(const MatrixSource& source, size_t columns) {
  return {*kernels::ThisCpu().target, source, InterleavedRuns(columns, kOneBlock, size_t(Lanes())),
          MatrixUse::kConstant};
}

std::vector<kernels::Contraction::Band> NarrowBandsOf(const Matrix<float>& matrix) {
  std::vector<kernels::Contraction::Band> bands;
  size_t total = 0;
  for (size_t index = 0; index < matrix.panel_count(); ++index) {
    const float* const panel = matrix.float_panels() + index * matrix.panel_bytes() / sizeof(float);
    const auto is_zero = [&](size_t k) {
      return std::all_of(panel + k * matrix.lanes(), panel + (k + 1) * matrix.lanes(),
                         [](float weight) { return weight == 0; });
    };
    auto& [begin, end] = bands.emplace_back(kernels::Contraction::Band{0, matrix.depth()});
    while (begin < end && is_zero(begin)) ++begin;
    while (begin < end && is_zero(end - 1)) --end;
    total += end - begin + cost::kTermsForABand;
  }
  if (double(total) > cost::kShareOfNarrowBands * double(matrix.panel_count() * matrix.depth()))
    bands.clear();
  return bands;
}

void LoadLinear(Instruction& instruction, const Attributes&, std::span<const Tensor> constants) {
  const auto constant = [&](size_t i) { return ConstantOperand(instruction, i, constants); };
  instruction.packed = std::make_shared<const Dense>(constant(1), constant(2), constant(3));
  instruction.operands.resize(1);
}

void LowerLinear(Lowering& l) {
  const Dense& dense = l.Packed<Dense>();
  const View x = l.WholeFloats(0);
  CheckInputs(x, dense.matrix.depth());
  const size_t loop_axes = x.rank() - 1;
  const bool fits_panels = dense.columns % Lanes() == 0 && x.strides.back().IsAlways(1);
  const bool is_far =
      dense.matrix.is_beyond_l2() || (l.builder.work.has_far_weights && fits_panels);
  if (!dense.matrix.float_panels() || is_far) {
    const View padded = MultiplyByMatrix(l.builder, x, dense.matrix, dense.bias);
    return l.Define(padded.Narrowed(loop_axes, 0, dense.columns));
  }
  // A contraction takes x in any layout, and writes no more than the columns.
  const SizeSpan loops = SizeSpan(x.dims).first(loop_axes);
  const View panels = PanelsOf(l.builder, dense.matrix);
  const View out = AllocateProduct(l.builder, x, dense.columns);
  Task task{Contracting{dense.bands.empty() ? nullptr : dense.bands.data()},
            {out, x, Looped(panels, loops)},
            loop_axes};
  if (!dense.bias.empty())
    task.operands.push_back(Looped(l.builder.Constant(dense.bias.data(), {dense.columns}), loops));
  l.builder.Emit(std::move(task));
  l.Define(out);
}

// b [..., depth, columns] as [..., depth, panels, lanes], each panel contiguous.
View InPanels(Builder& builder, const View& b) {
  const size_t last = b.rank() - 1;
  const Size lanes = Lanes(), whole = b.dims[last] / lanes, rest = b.dims[last] % lanes;
  const auto panels = [&](const Size& first, const Size& count, const Size& width) {
    return b.Narrowed(last, first * lanes, count, lanes).WithAxis(last + 1, width, b.strides[last]);
  };
  Order order = PlainOrder(b.rank() + 1);
  std::swap(order[last - 1], order[last]);
  const View packed =
      builder.Allocate(panels(0, DividedUp(b.dims[last], lanes), lanes).dims, order);
  builder.Copy(panels(0, whole, lanes), packed.Narrowed(last, 0, whole));
  if (rest != 0)
    builder.Copy(panels(whole, 1, rest),
                 packed.Narrowed(last, whole, 1).Narrowed(last + 1, 0, rest));
  return packed;
}

// Wide rows of b compete for a few sets of the cache, which matters if b is read again and again.
bool RepaysPanels(const Builder& builder, const View& a, const View& b) {
  const int64_t columns = b.dims.back().sample(), depth = b.dims[b.rank() - 2].sample();
  const bool is_reused =
      a.dims[a.rank() - 2].sample() >= cost::kRowsForPacking ||
      (builder.ChangesOf(a) == Changes::kByStep && builder.ChangesOf(b) != Changes::kByStep);
  return is_reused && columns > 4 * Lanes() &&
         size_t(columns * depth) * sizeof(float) > cost::MatrixWorthPacking();
}

// Whether the lanes should go along the depth: b has too few columns for them, or would have to be
// transposed back for too few rows. That changes the order of the sums, so it must not depend on
// the strides, which differ between a step and a clip.
bool HasDepthLanes(const View& a, const View& b, bool is_b_transposed) {
  const Size &rows = a.dims[a.rank() - 2], &depth = a.dims.back();
  if (is_b_transposed &&
      rows <= (depth < 2 * Lanes() ? cost::kRowsForShortDots : cost::kRowsForDots))
    return depth >= Lanes() / 2;
  return b.dims.back() < cost::kColumnsForDots && depth >= Lanes();
}

// out [..., columns], a [..., depth], b [..., depth, columns].
Task DotsTask(const View& out, const View& a, const View& b) {
  Order order = PlainOrder(b.rank());
  std::swap(order[b.rank() - 1], order[b.rank() - 2]);
  return {
      Dotting{}, {out, a.WithAxis(a.rank() - 1, out.dims.back()), b.Permuted(order)}, out.rank()};
}

void LowerMatMul(Lowering& l) {
  const View a = l.WholeFloats(0), b = l.WholeFloats(1);
  if (a.rank() == 0 || b.rank() == 0) Fail("its operands must not be scalars");
  if (l.instruction.projection) {
    if (const std::optional<View> product = TryReassociating(l, a, b)) return l.Define(*product);
  }
  l.Define(MatMul(l.builder, a, b,
                  l.instruction.has_transposed_factor && !l.builder.IsFromConstants(b)));
}

constexpr Opcode kOpcodes[] = {
    {"Linear", 2, 4, LowerLinear, true, LoadLinear},
    {"MatMul", 2, 2, LowerMatMul},
};

}  // namespace

Dense::Dense(const Tensor& weights, const Tensor& given_bias, const Tensor& scales) {
  const bool quantized = IsQuantized(weights.type);
  if (weights.dims.size() != 2 || CountOf(weights.dims) == 0 ||
      !(quantized || IsHalf(weights.type) || weights.type == DataType::kFloat32)) {
    Fail("its weights must be a matrix of float32, float16, bfloat16, int16 or int8, but are ",
         ToString(weights.type), " of shape ", ToString(weights.dims));
  }
  CheckOneForEachOutput(given_bias, "bias", DataType::kFloat32, weights);
  CheckOneForEachOutput(scales, "scales", DataType::kFloat32, weights);
  if (quantized != bool(scales))
    Fail("it must have scales if and only if its weights are int8 or int16");
  columns = weights.dims[0];
  bias = PaddedBias(given_bias);
  matrix = Packed(
      {weights.type, weights.data, static_cast<const float*>(scales.data), size_t(weights.dims[1])},
      size_t(columns));
  if (matrix.float_panels()) bands = NarrowBandsOf(matrix);
  // Adding zero gives a sum of -0 one sign, whether or not the zeros after its band are skipped.
  if (!bands.empty()) bias.resize(matrix.panel_count() * matrix.lanes());
}

const Matrix<float>& Dense::Transposed() const {
  std::call_once(transposing_, [&] {
    const size_t count = size_t(columns), lanes = matrix.lanes();
    std::vector<float> by_input(matrix.depth() * count);
    for (size_t first = 0; first < count; first += lanes) {
      const float* panel =
          matrix.float_panels() + first / lanes * matrix.panel_bytes() / sizeof(float);
      for (size_t k = 0; k < matrix.depth(); ++k)
        std::copy_n(panel + k * lanes, std::min(lanes, count - first),
                    &by_input[k * count + first]);
    }
    transposed_ = Packed({DataType::kFloat32, by_input.data(), nullptr, count}, matrix.depth());
  });
  return transposed_;
}

void CheckOneForEachOutput(const Tensor& vector, const char* name, DataType type,
                           const Tensor& weights) {
  if (!vector || (vector.type == type && std::ranges::equal(vector.dims, weights.dims.first(1))))
    return;
  Fail("its ", name, " must be ", ToString(type), " of shape [", weights.dims[0], "], and not ",
       ToString(vector.type), " of shape ", ToString(vector.dims));
}

std::vector<float> PaddedBias(const Tensor& bias) {
  if (!bias) return {};
  std::vector<float> padded(RoundUp(size_t(bias.dims[0]), size_t(Lanes())));
  ReadValues(bias.type, bias.data, 1, size_t(bias.dims[0]), padded.data());
  return padded;
}

void CheckInputs(const View& x, size_t inputs) {
  if (x.rank() == 0 || x.dims.back() != int64_t(inputs))
    Fail("its operand must have ", inputs, " columns, but has shape ", ToString(x.dims));
}

View AllocateProduct(Builder& builder, const View& a, const Size& columns) {
  const View rows = a.WithoutAxis(a.rank() - 1);
  Order order = MemoryOrder({&rows, 1});
  order.push_back(rows.rank());
  return builder.Allocate(rows.WithAxis(rows.rank(), columns).dims, order);
}

View Looped(const View& view, SizeSpan loops) {
  Sizes shape(loops.begin(), loops.end());
  std::ranges::copy(view.dims, std::back_inserter(shape));
  return view.Broadcast(shape);
}

View PanelsOf(Builder& builder, const Matrix<float>& matrix) {
  View panels = builder.Constant(matrix.float_panels(), {int64_t(matrix.bytes() / sizeof(float))});
  panels.dims = {int64_t(matrix.depth()), int64_t(matrix.panel_count()), Lanes()};
  panels.strides = {Lanes(), int64_t(matrix.panel_bytes() / sizeof(float)), 1};
  return panels;
}

View MatMul(Builder& builder, View a, View b, bool is_b_transposed) {
  if (a.rank() == 1) {
    const View product = MatMul(builder, a.WithAxis(0), b, is_b_transposed);
    return product.WithoutAxis(product.rank() - 1 - (b.rank() > 1));
  }
  if (b.rank() == 1) {
    const View product = MatMul(builder, a, b.WithAxis(1), false);
    return product.WithoutAxis(product.rank() - 1);
  }
  const Size depth = a.dims.back(), columns = b.dims.back();
  if (b.dims[b.rank() - 2] != depth) {
    Fail("shapes ", ToString(a.dims), " and ", ToString(b.dims), " do not multiply");
  }
  Sizes loops =
      BroadcastShape({a.dims.begin(), a.dims.end() - 2}, {b.dims.begin(), b.dims.end() - 2});
  if (depth == 1) return builder.Apply("Mul", {a, b});
  const bool has_dots = HasDepthLanes(a, b, is_b_transposed);
  const size_t rows_axis = b.rank() - 2;
  if (has_dots) {
    a = builder.WithContiguous(a, a.rank() - 1);
    b = builder.WithContiguous(b, rows_axis);
  } else if (RepaysPanels(builder, a, b)) {
    b = InPanels(builder, b);
  } else {
    b = builder.WithContiguous(b, b.rank() - 1);
    const bool lacks_padding = builder.work.ArrayOf(b).lacks_padding() && ReadsPastColumns(columns);
    if (lacks_padding) b = builder.Copied(b, PlainOrder(b.rank()));
  }
  loops.push_back(a.dims[a.rank() - 2]);
  Sizes a_shape = loops, b_shape = loops;
  a_shape.push_back(depth);
  std::ranges::copy(SizeSpan(b.dims).subspan(rows_axis), std::back_inserter(b_shape));
  a = a.Broadcast(a_shape);
  const View out = AllocateProduct(builder, a, columns);
  b = b.WithAxis(rows_axis).Broadcast(b_shape);
  builder.Emit(has_dots ? DotsTask(out, a, b) : Task{Contracting{}, {out, a, b}, loops.size()});
  return out;
}

View MultiplyByMatrix(Builder& builder, const View& x, const Matrix<float>& matrix,
                      const std::vector<float>& bias) {
  const View rows = builder.WithContiguous(x, x.rank() - 1);
  const View out = AllocateProduct(builder, rows, int64_t(matrix.panel_count() * matrix.lanes()));
  builder.Emit({Multiplying{&matrix, &bias}, {out, rows}, x.rank() - 1});
  return out;
}

std::optional<Opcode> ProductOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
