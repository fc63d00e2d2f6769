// Every instruction that moves or multiplies values is a function here and a line in kOpcodes. The
// element-wise ones and the reductions come from the kernels' own lists.
#include "iterator/instructions.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace ort_recurrent::iterator {
namespace {

constexpr size_t kAny = kMaxInstructions;

template <class Kernel>
const Kernel* FindKernel(const Kernel* list, const std::string& name) {
  while (list->name && name != list->name) ++list;
  return list->name ? list : nullptr;
}

const kernels::MapKernel* FindMap(const std::string& name) {
  return FindKernel(kernels::ThisCpu().target->maps, name);
}

const kernels::ReduceKernel* FindReduction(const std::string& name) {
  return FindKernel(kernels::ThisCpu().target->reductions,
                    name == "ReduceMean" ? "ReduceSum" : name);
}

// Ascending positions in a view's dims.
std::vector<size_t> DistinctAxes(const View& view, Dims axes) {
  std::vector<size_t> positions;
  for (const int64_t axis : axes) positions.push_back(view.AxisAt(axis));
  std::ranges::sort(positions);
  if (std::ranges::adjacent_find(positions) != positions.end()) Fail("it names an axis twice");
  return positions;
}

// Integers in pairs: (-1, size), or (operand, axis) for the size of an operand's axis.
Ints TargetShape(const Lowering& l) {
  if (l.instruction.integers.size() > 2 * kMaxRank) Fail("its shape is past the limit on rank");
  Ints shape;
  for (size_t i = 0; i < l.instruction.integers.size(); i += 2) {
    if (l.Integer(i) == -1) {
      shape.push_back(l.Integer(i + 1));
    } else {
      const View like = l.Operand(size_t(l.Integer(i)));
      shape.push_back(like.dims[like.AxisAt(l.Integer(i + 1))]);
    }
  }
  return shape;
}

void LowerMap(Lowering& l) {
  const Instruction& i = l.instruction;
  l.Define(l.builder.Map(*FindMap(i.name), l.Operands(), i.alpha, i.beta));
}

// Integers: whether to keep the axes, then the axes.
void LowerReduction(Lowering& l) {
  const View x = l.Operand(0);
  const bool keep = l.Integer(0) != 0;
  const std::vector<size_t> axes = DistinctAxes(x, Dims(l.instruction.integers).subspan(1));
  std::vector<size_t> order(x.dims.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(),
                        [&](size_t at) { return !std::ranges::count(axes, at); });
  const View permuted = x.Permuted(order);
  View out = l.builder.Reduce(*FindReduction(l.instruction.name), permuted, axes.size());
  if (l.instruction.name == "ReduceMean") {
    const int64_t count = CountOf(Dims(permuted.dims).last(axes.size()));
    out = l.builder.Map(*FindMap("DivideBy"), {out}, float(std::max<int64_t>(count, 1)), 0);
  }
  for (size_t i = 0; keep && i < axes.size(); ++i) out = out.WithAxis(axes[i]);
  l.Define(out);
}

// Integers: axis, start, end and step, as ONNX's Slice takes them.
void LowerSlice(Lowering& l) {
  const View x = l.Operand(0);
  const size_t at = x.AxisAt(l.Integer(0));
  const int64_t size = x.dims[at], step = std::clamp(l.Integer(3), -size - 1, size + 1);
  if (step == 0) Fail("its step is 0");
  const auto bound = [&](int64_t index, int64_t low) {
    return std::max(low, std::min(index < 0 ? index + size : index, step < 0 ? size - 1 : size));
  };
  const int64_t start = bound(l.Integer(1), 0), end = bound(l.Integer(2), step < 0 ? -1 : 0);
  const int64_t count = size ? (end - start + step - (step < 0 ? -1 : 1)) / step : 0;
  l.Define(x.Narrowed(at, start, std::max<int64_t>(count, 0), step));
}

void LowerTranspose(Lowering& l) {
  const View x = l.Operand(0);
  if (DistinctAxes(x, l.instruction.integers).size() != x.rank()) Fail("it leaves out an axis");
  std::vector<size_t> order = {0};
  for (const int64_t axis : l.instruction.integers) order.push_back(x.AxisAt(axis));
  l.Define(x.Permuted(order));
}

void LowerSqueeze(Lowering& l) {
  View x = l.Operand(0);
  const std::vector<size_t> axes = DistinctAxes(x, l.instruction.integers);
  for (auto at = axes.rbegin(); at != axes.rend(); ++at) x = x.WithoutAxis(*at);
  l.Define(x);
}

void LowerUnsqueeze(Lowering& l) {
  View x = l.Operand(0), result = x;
  result.dims.resize(x.dims.size() + l.instruction.integers.size(), 1);
  if (result.rank() > kMaxRank) Fail("its result is past the limit on rank");
  for (const size_t at : DistinctAxes(result, l.instruction.integers)) x = x.WithAxis(at);
  l.Define(x);
}

void LowerReshape(Lowering& l) {
  const View x = l.Operand(0);
  Ints shape = TargetShape(l);
  const int64_t count = CountOf(x.Shape());
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    const int64_t rest = CountOf(shape);
    *free = rest ? count / rest : 0;
  }
  if (CountOf(shape) != count) {
    Fail("shape ", ToString(x.Shape()), " cannot become ", ToString(shape));
  }
  const std::optional<View> view = x.Reshaped(shape);
  l.Define(view ? *view : *l.builder.Copied(x).Reshaped(shape));
}

void LowerExpand(Lowering& l) {
  const View x = l.Operand(0);
  Ints dims = BroadcastShape(x.Shape(), TargetShape(l));
  if (size_t(CountOf(dims)) > kMaxScratchBytes / sizeof(float)) {
    Fail("shape ", ToString(dims), " is past the limit on scratch memory");
  }
  dims.insert(dims.begin(), x.dims[0]);
  l.Define(x.Broadcast(dims));
}

void LowerConcat(Lowering& l) {
  std::vector<View> pieces = l.Operands();
  // As in ORT, the shape of an empty piece does not matter unless all are empty.
  const auto is_empty = [](const View& piece) { return CountOf(piece.Shape()) == 0; };
  if (!std::ranges::all_of(pieces, is_empty)) std::erase_if(pieces, is_empty);
  const size_t at = pieces[0].AxisAt(l.Integer(0));
  Ints shape = pieces[0].Shape();
  int64_t total = 0;
  for (const View& piece : pieces) {
    if (piece.rank() == shape.size()) shape[at - 1] = piece.dims[at];
    if (piece.Shape() != shape) {
      Fail("shapes ", ToString(pieces[0].Shape()), " and ", ToString(piece.Shape()),
           " do not join");
    }
    total = int64_t(CheckedProduct(size_t(total + piece.dims[at]), 1));
  }
  shape[at - 1] = total;
  const View out = l.builder.Allocate(Builder::Align(pieces), shape);
  int64_t start = 0;
  for (const View& piece : pieces) {
    l.builder.Copy(piece, out.Narrowed(at, start, piece.dims[at]));
    start += piece.dims[at];
  }
  l.Define(out);
}

void LowerGather(Lowering& l) {
  View operands[] = {l.builder.Contiguous(l.Operand(0)), l.builder.Contiguous(l.Operand(1))};
  const Stage stage = Builder::Align(operands);
  const auto& [table, indices] = operands;
  const size_t at = table.AxisAt(l.Integer(0));
  const int64_t size = table.dims[at];
  if (size >= 1 << 24) Fail("a table of ", size, " entries is past what float32 can index");
  Ints shape(table.dims.begin() + 1, table.dims.begin() + ptrdiff_t(at));
  const int64_t outer = CountOf(shape), count = CountOf(indices.Shape());
  const int64_t inner = CountOf(Dims(table.dims).subspan(at + 1));
  shape.insert(shape.end(), indices.dims.begin() + 1, indices.dims.end());
  shape.insert(shape.end(), table.dims.begin() + ptrdiff_t(at) + 1, table.dims.end());
  const View out = l.builder.Allocate(stage, shape);
  l.Define(out);
  if (CountOf(shape) == 0) return;
  const auto time_stride = [](const View& view) { return view.dims[0] > 1 ? view.strides[0] : 0; };
  l.builder.Emit(stage, [=, steps = out.dims[0], to = out.address, from = table.address,
                         chosen = indices.address, table_stride = time_stride(table),
                         index_stride = time_stride(indices)](const Frame& frame) {
    float* next = to.In(frame);
    for (int64_t t = 0; t < steps; ++t) {
      for (int64_t o = 0; o < outer; ++o) {
        for (int64_t i = 0; i < count; ++i, next += inner) {
          const float index = chosen.In(frame)[t * index_stride + i];
          if (!(index >= float(-size) && index < float(size))) {
            Fail("Gather: index ", index, " is out of range for an axis of size ", size);
          }
          const int64_t entry = int64_t(index) + (int64_t(index) < 0 ? size : 0);
          const float* values = from.In(frame) + t * table_stride + (o * size + entry) * inner;
          if (inner == 1) {
            *next = *values;
          } else {
            std::memcpy(next, values, size_t(inner) * sizeof(float));
          }
        }
      }
    }
  });
}

// Operands: x, then the constants: weights [outputs, inputs], a bias, and scales for int8.
void LoadLinear(Instruction& instruction, const Attributes&, std::span<const Tensor> constants) {
  const Tensor weights = ConstantOperand(instruction, 1, constants);
  const Tensor bias = ConstantOperand(instruction, 2, constants);
  const Tensor scales = ConstantOperand(instruction, 3, constants);
  const bool quantized = weights.type == DataType::kInt8;
  if (weights.dims.size() != 2 || CountOf(weights.dims) == 0 ||
      !(quantized || IsHalf(weights.type) || weights.type == DataType::kFloat32)) {
    Fail("its weights must be a matrix of float32, float16, bfloat16 or int8, but are ",
         ToString(weights.type), " of shape ", ToString(weights.dims));
  }
  for (const Tensor& vector : {bias, scales}) {
    if (vector && (vector.type != DataType::kFloat32 ||
                   !std::ranges::equal(vector.dims, weights.dims.first(1)))) {
      Fail("its bias and scales must be float32 of shape [", weights.dims[0], "], but one is ",
           ToString(vector.type), " of shape ", ToString(vector.dims));
    }
  }
  if (quantized != bool(scales)) Fail("it must have scales if and only if its weights are int8");
  const kernels::Target& target = *kernels::ThisCpu().target;
  const size_t columns = size_t(weights.dims[0]), lanes = target.f32.lanes;
  const MatrixSource source{weights.type, weights.data, static_cast<const float*>(scales.data),
                            size_t(weights.dims[1])};
  Dense dense{{target, source, InterleavedRuns(columns, kOneBlock, lanes), MatrixUse::kConstant},
              {},
              columns};
  if (bias) {
    dense.bias.resize(RoundUp(columns, lanes));
    ReadValues(bias.type, bias.data, 1, columns, dense.bias.data());
  }
  instruction.dense = std::make_unique<Dense>(std::move(dense));
  instruction.operands.resize(1);
}

void LowerLinear(Lowering& l) {
  const Dense& dense = *l.instruction.dense;
  l.Define(l.builder.Linear(l.Operand(0), dense.matrix, dense.bias, dense.columns));
}

void LowerMatMul(Lowering& l) { l.Define(l.builder.MatMul(l.Operand(0), l.Operand(1))); }

constexpr Opcode kOpcodes[] = {
    {"Slice", 1, 1, LowerSlice},
    {"Transpose", 1, 1, LowerTranspose},
    {"Squeeze", 1, 1, LowerSqueeze},
    {"Unsqueeze", 1, 1, LowerUnsqueeze},
    {"Reshape", 1, kAny, LowerReshape},
    {"Expand", 1, kAny, LowerExpand},
    {"Concat", 1, kAny, LowerConcat},
    {"Gather", 2, 2, LowerGather},
    {"Linear", 2, 4, LowerLinear, LoadLinear},
    {"MatMul", 2, 2, LowerMatMul},
};

}  // namespace

Opcode FindOpcode(const std::string& name) {
  for (const Opcode& opcode : kOpcodes) {
    if (name == opcode.name) return opcode;
  }
  if (const kernels::MapKernel* map = FindMap(name))
    return {map->name, map->arity, map->arity, LowerMap};
  if (const kernels::ReduceKernel* fold = FindReduction(name))
    return {fold->name, 1, 1, LowerReduction};
  const Op* op = FindRecurrentOp(name);
  if (!op || op->form == OpForm::kStandard) Fail("there is no such instruction");
  return RecurrentOpcode(*op);
}

Tensor ConstantOperand(const Instruction& instruction, size_t operand,
                       std::span<const Tensor> constants) {
  if (operand >= instruction.operands.size() || instruction.operands[operand] < 0) return {};
  const size_t input = size_t(instruction.operands[operand]);
  if (input >= constants.size() || !constants[input]) {
    Fail("operand ", operand, " must be a constant, invariant input");
  }
  return constants[input];
}

}  // namespace ort_recurrent::iterator
