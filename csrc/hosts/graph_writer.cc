#include "hosts/graph_writer.h"

#include <algorithm>
#include <map>

#include "hosts/onnx_fields.h"
#include "hosts/outcome.h"
#include "ort/declared_tensor.h"
#include "ort/metadata.h"

namespace ort_recurrent::hosts {
namespace {

using ort::api;
using ort::Check;
using ort::Get;
using Values = std::vector<const OrtValueInfo*>;

std::string NameOf(const OrtValueInfo* value) {
  return value ? Get<const char*>(api->GetValueInfoName, value) : "";
}

Strings NamesOf(const Values& values) {
  Strings names;
  for (const OrtValueInfo* value : values) names.push_back(NameOf(value));
  return names;
}

Values InputsOf(const OrtGraph* graph) {
  return ListOf<OrtValueInfo>(api->Graph_GetNumInputs, api->Graph_GetInputs, graph);
}

Values OutputsOf(const OrtGraph* graph) {
  return ListOf<OrtValueInfo>(api->Graph_GetNumOutputs, api->Graph_GetOutputs, graph);
}

// By the names of their attributes.
std::map<std::string, const OrtGraph*> SubgraphsOf(const OrtNode* node) {
  std::vector<const OrtGraph*> graphs(Get<size_t>(api->Node_GetNumSubgraphs, node));
  std::vector<const char*> names(graphs.size());
  if (!graphs.empty())
    Check(api->Node_GetSubgraphs(node, graphs.data(), graphs.size(), names.data()));
  std::map<std::string, const OrtGraph*> named;
  for (size_t i = 0; i < graphs.size(); ++i) named[names[i]] = graphs[i];
  return named;
}

Message TypeOf(const OrtTypeInfo* type) {
  if (!type) return {};
  const ONNXType kind = Get<ONNXType>(api->GetOnnxTypeFromTypeInfo, type);
  if (kind == ONNX_TYPE_TENSOR) {
    const ort::DeclaredTensor tensor(
        Get<const OrtTensorTypeAndShapeInfo*>(api->CastTypeInfoToTensorInfo, type));
    return onnx::TensorTypeOf(tensor.type, tensor.has_shape ? &tensor.sizes : nullptr,
                              tensor.axis_names);
  }
  const auto take = [](OrtTypeInfo* inner) {
    return TypeOf(ort::Owned<OrtTypeInfo>(inner, api->ReleaseTypeInfo).get());
  };
  if (kind == ONNX_TYPE_SEQUENCE) {
    const auto* sequence =
        Get<const OrtSequenceTypeInfo*>(api->CastTypeInfoToSequenceTypeInfo, type);
    return onnx::SequenceTypeOf(take(Get<OrtTypeInfo*>(api->GetSequenceElementType, sequence)));
  }
  if (kind != ONNX_TYPE_OPTIONAL) throw LeftAlone("it has a map or a sparse tensor");
  const auto* optional = Get<const OrtOptionalTypeInfo*>(api->CastTypeInfoToOptionalTypeInfo, type);
  return onnx::OptionalTypeOf(take(Get<OrtTypeInfo*>(api->GetOptionalContainedTypeInfo, optional)));
}

const OrtTypeInfo* TypeInfoOf(const OrtValueInfo* value) {
  return Get<const OrtTypeInfo*>(api->GetValueInfoTypeInfo, value);
}

Message WriteValue(const OrtValueInfo* value) {
  return onnx::ValueOf(NameOf(value), TypeOf(TypeInfoOf(value)));
}

constexpr DataType kString = DataType(ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);

Message WritePort(const OrtValueInfo* value) {
  const OrtTypeInfo* const type = TypeInfoOf(value);
  const auto* tensor =
      type ? Get<const OrtTensorTypeAndShapeInfo*>(api->CastTypeInfoToTensorInfo, type) : nullptr;
  if (!tensor || ort::DeclaredTensor(tensor).type == kString)
    throw LeftAlone(Join(Quoted(NameOf(value)), " is not a tensor of numbers"));
  return WriteValue(value);
}

Message WriteTensor(const std::string& name, const OrtValue* value) {
  const Tensor tensor = ort::Describe(value);
  if (!tensor || tensor.type == kString) throw LeftAlone("it has a constant that holds no numbers");
  const size_t bytes = Get<size_t>(api->GetTensorSizeInBytes, value);
  return onnx::TensorOf(name, tensor.type, tensor.dims,
                        {static_cast<const char*>(tensor.data), bytes});
}

template <class Item>
std::vector<Item> ReadAttribute(const OrtOpAttr* attribute, OrtOpAttrType type) {
  size_t bytes = 0;
  ort::Succeeded(api->ReadOpAttr(attribute, type, nullptr, 0, &bytes));
  std::vector<Item> items(bytes / sizeof(Item));
  if (bytes) Check(api->ReadOpAttr(attribute, type, items.data(), bytes, &bytes));
  return items;
}

template <class Item>
Item ReadScalar(const OrtOpAttr* attribute, OrtOpAttrType type) {
  Item item;
  Get<size_t>(api->ReadOpAttr, attribute, type, &item, sizeof item);
  return item;
}

}  // namespace

std::vector<const OrtNode*> NodesOf(const OrtGraph* graph) {
  return ListOf<OrtNode>(api->Graph_GetNumNodes, api->Graph_GetNodes, graph);
}

Strings InputNamesOf(const OrtNode* node) {
  return NamesOf(ListOf<OrtValueInfo>(api->Node_GetNumInputs, api->Node_GetInputs, node));
}

Strings OutputNamesOf(const OrtNode* node) {
  return NamesOf(ListOf<OrtValueInfo>(api->Node_GetNumOutputs, api->Node_GetOutputs, node));
}

std::optional<std::string> OtherDomainIn(const OrtGraph* graph) {
  for (const OrtNode* node : NodesOf(graph)) {
    const std::string domain = Get<const char*>(api->Node_GetDomain, node);
    if (domain != "" && domain != "ai.onnx.ml" && domain != "com.microsoft") return domain;
    for (const auto& [name, inner] : SubgraphsOf(node)) {
      if (std::optional<std::string> found = OtherDomainIn(inner)) return found;
    }
  }
  return std::nullopt;
}

Message GraphWriter::WriteAttribute(const OrtOpAttr* attribute, const std::string& name) {
  using Field = onnx::Attribute;
  const OrtOpAttrType type = Get<OrtOpAttrType>(api->OpAttr_GetType, attribute);
  Message written;
  switch (type) {
    case ORT_OP_ATTR_INT:
      return onnx::AttributeOf(name, Field::kInt)
          .Number(Field::kInt, ReadScalar<int64_t>(attribute, type));
    case ORT_OP_ATTR_FLOAT:
      return onnx::AttributeOf(name, Field::kFloat)
          .Float(Field::kFloat, ReadScalar<float>(attribute, type));
    case ORT_OP_ATTR_INTS:
      written = onnx::AttributeOf(name, Field::kInts);
      for (const int64_t item : ReadAttribute<int64_t>(attribute, type))
        written.Number(Field::kInts, item);
      return written;
    case ORT_OP_ATTR_FLOATS:
      written = onnx::AttributeOf(name, Field::kFloats);
      for (const float item : ReadAttribute<float>(attribute, type))
        written.Float(Field::kFloats, item);
      return written;
    case ORT_OP_ATTR_STRING: {
      const std::vector<char> text = ReadAttribute<char>(attribute, type);
      return onnx::AttributeOf(name, Field::kString)
          .Text(Field::kString, {text.data(), text.size()});
    }
    case ORT_OP_ATTR_STRINGS: {
      // Each ends with a NUL.
      const std::vector<char> texts = ReadAttribute<char>(attribute, type);
      written = onnx::AttributeOf(name, Field::kStrings);
      for (auto start = texts.begin(); start < texts.end();) {
        const auto end = std::find(start, texts.end(), '\0');
        written.Text(Field::kStrings, {start, end});
        start = end + 1;
      }
      return written;
    }
    case ORT_OP_ATTR_TENSOR:
      attribute_tensors_.emplace_back(
          Get<OrtValue*>(api->OpAttr_GetTensorAttributeAsOrtValue, attribute), api->ReleaseValue);
      return onnx::AttributeOf(name, Field::kTensor)
          .Nested(Field::kTensor, WriteTensor("", attribute_tensors_.back().get()));
    default:
      throw LeftAlone(Join("ORT does not show the attribute ", Quoted(name)));
  }
}

Message GraphWriter::WriteNode(const OrtNode* node) {
  Message written;
  for (const std::string& name : InputNamesOf(node)) written.Text(onnx::Node::kInput, name);
  for (const std::string& name : OutputNamesOf(node)) written.Text(onnx::Node::kOutput, name);
  written.Text(onnx::Node::kName, Get<const char*>(api->Node_GetName, node));
  written.Text(onnx::Node::kOp, Get<const char*>(api->Node_GetOperatorType, node));
  const std::string domain = Get<const char*>(api->Node_GetDomain, node);
  written.Text(onnx::Node::kDomain, domain);
  domains_.insert(domain);

  std::map<std::string, Message> attributes;
  for (const auto& [name, graph] : SubgraphsOf(node)) {
    Message body = WriteBody(graph);
    for (const OrtValueInfo* value : InputsOf(graph))
      body.Nested(onnx::Graph::kInput, WriteValue(value));
    for (const OrtValueInfo* value : OutputsOf(graph))
      body.Nested(onnx::Graph::kOutput, WriteValue(value));
    attributes[name] =
        onnx::AttributeOf(name, onnx::Attribute::kGraph).Nested(onnx::Attribute::kGraph, body);
  }
  for (const OrtOpAttr* attribute :
       ListOf<OrtOpAttr>(api->Node_GetNumAttributes, api->Node_GetAttributes, node)) {
    const std::string name = Get<const char*>(api->OpAttr_GetName, attribute);
    if (!attributes.contains(name)) attributes[name] = WriteAttribute(attribute, name);
  }
  for (const auto& [name, attribute] : attributes)
    written.Nested(onnx::Node::kAttribute, attribute);
  return written;
}

Message GraphWriter::WriteBody(const OrtGraph* graph) {
  Message body = Message().Text(onnx::Graph::kName, "graph");
  for (const OrtNode* node : NodesOf(graph)) body.Nested(onnx::Graph::kNode, WriteNode(node));
  // An initializer that a run may override is an input like any other: ORT always gives it.
  std::map<std::string, const OrtValueInfo*> constants;
  for (const OrtValueInfo* value :
       ListOf<OrtValueInfo>(api->Graph_GetNumInitializers, api->Graph_GetInitializers, graph)) {
    const bool is_constant = Get<bool>(api->ValueInfo_IsConstantInitializer, value);
    const bool is_outer = Get<bool>(api->ValueInfo_IsFromOuterScope, value);
    if (is_constant && !is_outer) constants[NameOf(value)] = value;
  }
  for (const auto& [name, value] : constants) {
    initializers.insert(name);
    body.Nested(onnx::Graph::kInitializer,
                WriteTensor(name, Get<const OrtValue*>(api->ValueInfo_GetInitializerValue, value)));
  }
  return body;
}

void GraphWriter::WritePorts(const OrtGraph* graph, Message& body) {
  std::set<std::string> read, read_inside, made;
  for (const OrtNode* node : NodesOf(graph)) {
    for (const std::string& name : InputNamesOf(node)) read.insert(name);
    for (const std::string& name : OutputNamesOf(node)) made.insert(name);
    for (const OrtValueInfo* value :
         ListOf<OrtValueInfo>(api->Node_GetNumImplicitInputs, api->Node_GetImplicitInputs, node))
      read_inside.insert(NameOf(value));
  }
  for (const OrtValueInfo* value : InputsOf(graph)) {
    const std::string name = NameOf(value);
    if (initializers.contains(name) && Get<bool>(api->ValueInfo_IsConstantInitializer, value))
      continue;
    if (!read.contains(name) && !read_inside.contains(name)) continue;
    has_input_of_subgraphs_alone |= !read.contains(name);
    inputs.push_back(name);
    body.Nested(onnx::Graph::kInput, WritePort(value));
  }
  for (const OrtValueInfo* value : OutputsOf(graph)) {
    if (!made.erase(NameOf(value))) continue;
    outputs.push_back(NameOf(value));
    body.Nested(onnx::Graph::kOutput, WritePort(value));
  }
  if (outputs.empty()) throw LeftAlone("it has nothing left to rewrite");
}

Message GraphWriter::Write(const OrtGraph* graph) {
  Message body = WriteBody(graph), model;
  WritePorts(graph, body);
  // Before version 4, every initializer had to be an input too.
  const int64_t ir_version = Get<int64_t>(api->Graph_GetOnnxIRVersion, graph);
  model.Number(onnx::Model::kIrVersion, std::max<int64_t>(ir_version, 4))
      .Nested(onnx::Model::kGraph, body);

  std::vector<const char*> domains(Get<size_t>(api->Graph_GetNumOperatorSets, graph));
  Ints versions(domains.size());
  Check(api->Graph_GetOperatorSets(graph, domains.data(), versions.data(), domains.size()));
  // ORT lists every domain that it knows, at its newest version, unless the model names another.
  for (const std::string& domain : domains_) {
    const auto found = std::ranges::find(domains, domain);
    if (found != domains.end())
      model.Nested(onnx::Model::kOpset,
                   onnx::OpsetOf(domain, versions[size_t(found - domains.begin())]));
  }
  for (const char* key : {ort::kStateKey, ort::kTimingKey}) {
    if (const auto value =
            ort::MetadataEntry(Get<OrtModelMetadata*>(api->Graph_GetModelMetadata, graph), key))
      model.Nested(onnx::Model::kMetadata, onnx::EntryOf(key, *value));
  }
  return model;
}

}  // namespace ort_recurrent::hosts
