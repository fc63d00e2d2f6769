#include "ort/shape_inference.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <random>

#include "rnn/spec.h"

namespace ort_recurrent::ort {
namespace {

struct Dim {
  int64_t size = -1;
  std::string name;
};

struct TensorType {
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::vector<Dim> dims;  // empty if the rank is unknown

  Dim At(const Layout& layout, Axis axis) const {
    if (layout.Position(axis) < 0) return {1, ""};
    return dims.size() == layout.rank() ? dims[size_t(layout.Position(axis))] : Dim{};
  }
  Dim Last() const { return dims.empty() ? Dim{} : dims.back(); }
};

TensorType InputType(const OrtShapeInferContext* context, const Op& op, Input input) {
  const size_t index = size_t(std::ranges::find(op.inputs, input) - op.inputs.begin());
  size_t count;
  Check(api->ShapeInferContext_GetInputCount(context, &count));
  OrtTensorTypeAndShapeInfo* info = nullptr;
  if (index >= count ||
      !Succeeded(api->ShapeInferContext_GetInputTypeShape(context, index, &info)) || !info) {
    return {};
  }
  TensorType type;
  size_t rank;
  Check(api->GetTensorElementType(info, &type.element));
  Check(api->GetDimensionsCount(info, &rank));
  Ints sizes(rank);
  std::vector<const char*> names(rank);
  Check(api->GetDimensions(info, sizes.data(), rank));
  Check(api->GetSymbolicDimensions(info, names.data(), rank));
  for (size_t i = 0; i < rank; ++i) type.dims.push_back({sizes[i], names[i] ? names[i] : ""});
  return type;
}

// Only the attributes that shapes depend on, which are integers and strings.
std::optional<Attribute> ReadAttribute(const OrtShapeInferContext* context,
                                       const std::string& name) {
  const bool is_text = name == "direction" || name.ends_with("_layout");
  const OrtOpAttr* attribute = nullptr;
  if ((!is_text && name != "broadcast_rows") ||
      !Succeeded(api->ShapeInferContext_GetAttribute(context, name.c_str(), &attribute)) ||
      !attribute) {
    return std::nullopt;
  }
  size_t size = 0;
  if (is_text) {
    char text[64];
    Check(api->ReadOpAttr(attribute, ORT_OP_ATTR_STRING, text, sizeof text, &size));
    return std::string(text, std::find(text, text + std::min(size, sizeof text), '\0'));
  }
  int64_t value;
  Check(api->ReadOpAttr(attribute, ORT_OP_ATTR_INT, &value, sizeof value, &size));
  return value;
}

// ORT takes -1 for a size, and takes equal names for equal sizes, even in a model that another
// process saved.
std::string FreshName() {
  static const uint32_t process = std::random_device()();
  static std::atomic<uint64_t> next{0};
  return Join("ort_recurrent_", process, "_", next++);
}

void SetOutput(OrtShapeInferContext* context, size_t index, ONNXTensorElementDataType element,
               const Layout& layout, const std::array<Dim, 5>& dims) {
  PerAxis sizes;
  std::ranges::transform(dims, sizes.begin(), &Dim::size);
  const Layout::Shape shape = layout.ShapeOf(sizes);
  Strings names(shape.rank);
  for (const Axis axis : {kSteps, kRows, kFeatures}) {
    const int position = layout.Position(axis);
    if (position >= 0 && dims[axis].size < 0) names[size_t(position)] = dims[axis].name;
  }
  std::vector<const char*> pointers;
  for (size_t i = 0; i < shape.rank; ++i) {
    if (shape.sizes[i] < 0 && names[i].empty()) names[i] = FreshName();
    pointers.push_back(names[i].c_str());
  }
  OrtTensorTypeAndShapeInfo* info;
  Check(api->CreateTensorTypeAndShapeInfo(&info));
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api->ReleaseTensorTypeAndShapeInfo)>
      owner(info, api->ReleaseTensorTypeAndShapeInfo);
  Check(api->SetTensorElementType(info, element));
  Check(api->SetDimensions(info, shape.sizes.data(), shape.rank));
  Check(api->SetSymbolicDimensions(info, pointers.data(), pointers.size()));
  Check(api->ShapeInferContext_SetOutputTypeShape(context, index, info));
}

// A node with wrong attributes still needs types, or ORT stops before the kernel can say why.
Spec SpecOrDefault(const Op& op, const OrtShapeInferContext* context) {
  try {
    return {op, Attributes([&](const std::string& name) { return ReadAttribute(context, name); })};
  } catch (const std::exception&) {
    return {op, Attributes([](const std::string&) { return std::nullopt; })};
  }
}

}  // namespace

void InferRecurrentShapes(const char* op_name, OrtShapeInferContext* context) {
  const Op& op = *FindRecurrentOp(op_name);
  const Spec spec = SpecOrDefault(op, context);
  const TensorType x = InputType(context, op, kX), projection = InputType(context, op, kProjection);
  Dim rows = x.At(spec.x_layout, kRows);
  if (spec.broadcast_rows) {
    // Two inputs may differ in their rows even if the model gives both one name.
    for (const Input input : {kH0, kC0, kMask}) {
      const TensorType other = InputType(context, op, input);
      if (other.element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED) continue;
      const Dim dim = other.At(input == kMask ? spec.mask_layout : spec.state_layout, kRows);
      if (dim.size != rows.size || dim.size < 0) rows = {};
    }
  }
  const Dim state = InputType(context, op, kR).Last();
  std::array<Dim, 5> dims = {x.At(spec.x_layout, kSteps), Dim{int64_t(spec.directions), ""}, rows,
                             state, Dim{1, ""}};
  size_t index = 0;
  if (op.form == OpForm::kSequence) SetOutput(context, index++, x.element, spec.y_layout, dims);
  SetOutput(context, index++, x.element, spec.final_layout, dims);
  if (op.kind != CellKind::kLstm) return;
  if (projection.element != ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
    dims[kFeatures] = projection.Last();
  SetOutput(context, index, x.element, spec.final_layout, dims);
}

}  // namespace ort_recurrent::ort
