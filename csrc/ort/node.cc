#include "ort/node.h"

#include <memory>

namespace ort_recurrent::ort {
namespace {

template <class List, class Getter>
std::optional<List> ReadList(const OrtKernelInfo* info, const char* name, Getter get) {
  size_t size = 0;
  if (!Succeeded(get(info, name, nullptr, &size))) return std::nullopt;
  List list(size);
  if (size) Check(get(info, name, list.data(), &size));
  return list;
}

std::optional<Strings> ReadStrings(const OrtKernelInfo* info, const char* name) {
  OrtAllocator* allocator;
  Check(api->GetAllocatorWithDefaultOptions(&allocator));
  char** texts = nullptr;
  size_t size = 0;
  if (!Succeeded(api->KernelInfoGetAttributeArray_string(info, name, allocator, &texts, &size))) {
    return std::nullopt;
  }
  const auto release = [&](char** all) {
    for (size_t i = 0; i < size; ++i) allocator->Free(allocator, all[i]);
    allocator->Free(allocator, all);
  };
  const std::unique_ptr<char*, decltype(release)> owner(texts, release);
  return Strings(texts, texts + size);
}

// ORT does not tell an attribute's type, so each is tried.
std::optional<Attribute> ReadAttribute(const OrtKernelInfo* info, const char* name) {
  if (int64_t value; Succeeded(api->KernelInfoGetAttribute_int64(info, name, &value))) return value;
  if (float value; Succeeded(api->KernelInfoGetAttribute_float(info, name, &value))) return value;
  if (auto text = ReadText([&](char* out, size_t* size) {
        return api->KernelInfoGetAttribute_string(info, name, out, size);
      })) {
    return *text;
  }
  // A list of another type may read as an empty one.
  const auto ints = ReadList<Ints>(info, name, api->KernelInfoGetAttributeArray_int64);
  if (ints && !ints->empty()) return *ints;
  const auto floats = ReadList<Floats>(info, name, api->KernelInfoGetAttributeArray_float);
  if (floats && !floats->empty()) return *floats;
  if (auto strings = ReadStrings(info, name)) return *strings;
  if (ints || floats) return Ints{};
  return std::nullopt;
}

}  // namespace

std::string NodeInfo::Name() const {
  return ReadText(
             [&](char* out, size_t* size) { return api->KernelInfo_GetNodeName(info_, out, size); })
      .value_or("");
}

std::string NodeInfo::FirstOutputName() const {
  for (size_t i = 0; i < output_count(); ++i) {
    if (const std::string name = OutputName(i); !name.empty()) return name;
  }
  return {};
}

std::string NodeInfo::Label() const { return Name().empty() ? FirstOutputName() : Name(); }

std::string NodeInfo::Subject(const char* op_name) const {
  const std::string node = Join("ort_recurrent: ", op_name, " node"), label = Label();
  if (label.empty()) return node;
  return Join(node, Name().empty() ? " with output " : " ", Quoted(label));
}

std::optional<std::string> NodeInfo::SessionSetting(const char* key) const {
  OrtKeyValuePairs* entries;
  Check(api->KernelInfo_GetConfigEntries(info_, &entries));
  const std::unique_ptr<OrtKeyValuePairs, decltype(api->ReleaseKeyValuePairs)> owner(
      entries, api->ReleaseKeyValuePairs);
  const char* const value = api->GetKeyValue(entries, key);
  return value ? std::optional<std::string>(value) : std::nullopt;
}

size_t NodeInfo::input_count() const {
  size_t count;
  Check(api->KernelInfo_GetInputCount(info_, &count));
  return count;
}

size_t NodeInfo::output_count() const {
  size_t count;
  Check(api->KernelInfo_GetOutputCount(info_, &count));
  return count;
}

std::string NodeInfo::InputName(size_t index) const {
  return ReadText([&](char* out, size_t* size) {
           return api->KernelInfo_GetInputName(info_, index, out, size);
         })
      .value_or("");
}

std::string NodeInfo::OutputName(size_t index) const {
  return ReadText([&](char* out, size_t* size) {
           return api->KernelInfo_GetOutputName(info_, index, out, size);
         })
      .value_or("");
}

Tensor NodeInfo::Constant(size_t index) const {
  int is_constant = 0;
  const OrtValue* value = nullptr;
  Check(api->KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
  return is_constant ? Describe(value) : Tensor{};
}

std::vector<Tensor> NodeInfo::Constants() const {
  std::vector<Tensor> constants;
  for (size_t i = 0; i < input_count(); ++i)
    constants.push_back(InputName(i).empty() ? Tensor{} : Constant(i));
  return constants;
}

std::vector<size_t> NodeInfo::FreeAxes(size_t index) const {
  OrtTypeInfo* type = nullptr;
  if (!Succeeded(api->KernelInfo_GetInputTypeInfo(info_, index, &type))) return {};
  const std::unique_ptr<OrtTypeInfo, decltype(api->ReleaseTypeInfo)> owner(type,
                                                                           api->ReleaseTypeInfo);
  const OrtTensorTypeAndShapeInfo* tensor = nullptr;
  Check(api->CastTypeInfoToTensorInfo(type, &tensor));
  if (!tensor) return {};
  size_t rank = 0;
  Check(api->GetDimensionsCount(tensor, &rank));
  Ints shape(rank);
  Check(api->GetDimensions(tensor, shape.data(), rank));
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (shape[axis] < 0) axes.push_back(axis);
  }
  return axes;
}

Attributes NodeInfo::attributes() const {
  return Attributes(
      [info = info_](const std::string& name) { return ReadAttribute(info, name.c_str()); });
}

Tensor Call::Input(size_t index) const {
  const OrtValue* value = nullptr;
  Check(api->KernelContext_GetInput(context_, index, &value));
  return Describe(value);
}

void* Call::Allocate(size_t index, DataType type, Dims dims) {
  if (index >= output_count_) return nullptr;
  OrtValue* value = nullptr;
  Check(api->KernelContext_GetOutput(context_, index, dims.data(), dims.size(), &value));
  const Tensor output = Describe(value);
  if (output && output.type != type) {
    Fail("output ", index, " must be ", ToString(type), ", but the model declares ",
         ToString(output.type));
  }
  return const_cast<void*>(output.data);
}

void Call::Run(size_t count, void (*task)(void*, size_t), void* context) {
  Check(api->KernelContext_ParallelFor(context_, task, count, 0, context));
}

}  // namespace ort_recurrent::ort
