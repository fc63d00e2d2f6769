// The numbers that onnx.proto gives to the fields that we write, and the parts of a model that both
// probes and real graphs have.
#pragma once

#include "base/attributes.h"
#include "base/tensor.h"
#include "hosts/message.h"

namespace ort_recurrent::hosts::onnx {

struct Model {
  enum { kIrVersion = 1, kGraph = 7, kOpset = 8, kMetadata = 14 };
};
struct Graph {
  enum { kNode = 1, kName = 2, kInitializer = 5, kInput = 11, kOutput = 12 };
};
struct Node {
  enum { kInput = 1, kOutput = 2, kName = 3, kOp = 4, kAttribute = 5, kDomain = 7 };
};
struct Attribute {
  enum { kName = 1, kFloat, kInt, kString, kTensor, kGraph, kFloats, kInts, kStrings, kType = 20 };
};

// The type of an attribute is one less than the field that holds its value.
inline Message AttributeOf(std::string_view name, int field) {
  return Message().Text(Attribute::kName, name).Number(Attribute::kType, field - 1);
}

inline Message OpsetOf(std::string_view domain, int64_t version) {
  return Message().Text(1, domain).Number(2, version);
}

inline Message EntryOf(std::string_view key, std::string_view value) {
  return Message().Text(1, key).Text(2, value);
}

// It refers to the data.
inline Message TensorOf(std::string_view name, DataType type, Dims shape, std::string_view data) {
  Message tensor;
  for (const int64_t size : shape) tensor.Number(1, size);
  return tensor.Number(2, int(type)).Text(8, name).Nested(9, Message::Over(data));
}

// One float32, in a file.
inline Message ExternalTensorOf(std::string_view name, std::string_view file) {
  return Message()
      .Number(2, int(DataType::kFloat32))
      .Text(8, name)
      .Nested(13, EntryOf("location", file))
      .Number(14, 1);
}

// A size is free if it is negative. Without `sizes`, even the rank is.
inline Message TensorTypeOf(DataType type, const Ints* sizes, const Strings& axis_names = {}) {
  Message tensor, shape;
  for (size_t axis = 0; sizes && axis < sizes->size(); ++axis) {
    Message dimension;
    if ((*sizes)[axis] >= 0) {
      dimension.Number(1, (*sizes)[axis]);
    } else if (!axis_names[axis].empty()) {
      dimension.Text(2, axis_names[axis]);
    }
    shape.Nested(1, dimension);
  }
  tensor.Number(1, int(type));
  if (sizes) tensor.Nested(2, shape);
  return Message().Nested(1, tensor);
}

inline Message SequenceTypeOf(const Message& element) {
  return Message().Nested(4, Message().Nested(1, element));
}

inline Message OptionalTypeOf(const Message& element) {
  return Message().Nested(9, Message().Nested(1, element));
}

// The type may be empty.
inline Message ValueOf(std::string_view name, const Message& type) {
  Message value = Message().Text(1, name);
  return type.size() ? value.Nested(2, type) : value;
}

}  // namespace ort_recurrent::hosts::onnx
