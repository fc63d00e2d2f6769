// QuantizedLinear, which rounds its operand and multiplies it by integers, and IntegerLinear, whose
// operand is whole numbers already.
#include "linear/level_matrix.h"
#include "program/instructions/products.h"

namespace ort_recurrent::program {
namespace {

struct QuantizedDense {
  LevelMatrix levels;
  std::vector<float> bias;  // padded to whole panels, or empty
  int64_t columns;
};

std::shared_ptr<const QuantizedDense> Packed(const Tensor& weights, const Tensor& zero_points,
                                             const Tensor& scales, const Tensor& bias) {
  if (weights.type != DataType::kInt8 || weights.dims.size() != 2 || CountOf(weights.dims) == 0) {
    Fail("its weights must be a matrix of int8, but are ", ToString(weights.type), " of shape ",
         ToString(weights.dims));
  }
  CheckOneForEachOutput(zero_points, "zero points", DataType::kInt8, weights);
  CheckOneForEachOutput(scales, "scales", DataType::kFloat32, weights);
  CheckOneForEachOutput(bias, "bias", DataType::kFloat32, weights);
  const size_t columns = size_t(weights.dims[0]);
  const std::vector<float> ones(columns, 1);
  const MatrixSource source{weights.type, weights.data,
                            scales ? static_cast<const float*>(scales.data) : ones.data(),
                            size_t(weights.dims[1])};
  const std::span zeros(static_cast<const int8_t*>(zero_points.data), zero_points ? columns : 0);
  return std::make_shared<const QuantizedDense>(QuantizedDense{
      {*kernels::ThisCpu().target, source, columns, zeros}, PaddedBias(bias), weights.dims[0]});
}

void LoadQuantizedLinear(Instruction& instruction, const Attributes&,
                         std::span<const Tensor> constants) {
  const auto constant = [&](size_t i) { return ConstantOperand(instruction, i, constants); };
  if (instruction.operands[1] < 0 || instruction.operands[2] < 0)
    Fail("it must have a scale and a zero point");
  instruction.packed = Packed(constant(3), constant(4), constant(5), constant(6));
  instruction.operands.resize(3);
}

// `quantization` holds the scale and the zero point.
void Multiply(Lowering& l, const View& quantization) {
  const auto& [levels, bias, columns] = l.Packed<QuantizedDense>();
  const View x = l.WholeFloats(0);
  CheckInputs(x, levels.inputs());
  const Matrix<float>& matrix = levels.matrix();
  const size_t loop_axes = x.rank() - 1;
  const View rows = l.builder.WithContiguous(x, loop_axes);
  const View out = AllocateProduct(l.builder, rows, int64_t(matrix.panel_count()) * Lanes());
  const View for_each_row = Looped(quantization, SizeSpan(x.dims).first(loop_axes));
  l.builder.Emit({Multiplying{&matrix, &bias, &levels}, {out, rows, for_each_row}, loop_axes});
  l.Define(out.Narrowed(loop_axes, 0, columns));
}

void LowerQuantizedLinear(Lowering& l) {
  const View quantization = l.builder.Allocate({2}, {0});
  for (const int64_t i : {0, 1}) {
    const View value = l.WholeFloats(size_t(1 + i));
    if (value.rank() != 0) Fail("its scale and its zero point must be scalars");
    l.builder.Copy(value, quantization.Narrowed(0, i, 1).WithoutAxis(0));
  }
  Multiply(l, quantization);
}

void LowerBytesLinear(Lowering& l) {
  constexpr float kAsTheyAre[] = {1, 0};
  Multiply(l, l.builder.Literal(kAsTheyAre, {2}, DataType::kFloat32));
}

// With float16 weights it is a Linear, which is exact while its sums stay below 2^24.
void LoadIntegerLinear(Instruction& instruction, const Attributes& own,
                       std::span<const Tensor> constants) {
  const Tensor weights = ConstantOperand(instruction, 1, constants);
  if (weights.type == DataType::kFloat16) {
    instruction.opcode = FindOpcode("Linear");
    return instruction.opcode.load(instruction, own, constants);
  }
  instruction.packed = Packed(weights, {}, {}, {});
  instruction.operands.resize(1);
}

constexpr Opcode kOpcodes[] = {
    {"QuantizedLinear", 4, 7, LowerQuantizedLinear, true, LoadQuantizedLinear},
    {"IntegerLinear", 2, 2, LowerBytesLinear, false, LoadIntegerLinear},
};

}  // namespace

std::optional<Opcode> QuantizedProductOpcode(const std::string& name) {
  return FindIn(kOpcodes, name);
}

}  // namespace ort_recurrent::program
