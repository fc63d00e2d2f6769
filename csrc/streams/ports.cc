#include "streams/ports.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ort/direct_call.h"
#include "ort/metadata.h"

namespace ort_recurrent::streams {
namespace {

using nlohmann::json;
using ort::api;
using ort::Get;

bool HoldsNumbers(DataType type) {
  return IsFloating(type) || IsQuantized(type) || type == DataType::kUint8 ||
         type == DataType::kInt32 || type == DataType::kInt64 || type == DataType::kBool;
}

template <class GetCount, class GetName, class GetType>
std::vector<Port> ReadPorts(const OrtSession* session, GetCount count, GetName get_name,
                            GetType get_type) {
  std::vector<Port> ports;
  for (size_t i = 0; i < Get<size_t>(count, session); ++i) {
    const std::string name = *ort::TakeText([&](OrtAllocator* allocator, char** text) {
      return get_name(session, i, allocator, text);
    });
    const ort::Owned<OrtTypeInfo> type(Get<OrtTypeInfo*>(get_type, session, i),
                                       api->ReleaseTypeInfo);
    const auto* info =
        Get<const OrtTensorTypeAndShapeInfo*>(api->CastTypeInfoToTensorInfo, type.get());
    if (info) ports.push_back({ort::DeclaredTensor(info), name});
    if (!info || !HoldsNumbers(ports.back().type))
      Fail(Quoted(name), " is of a type that a stream cannot hold");
  }
  return ports;
}

size_t IndexOf(const std::vector<Port>& ports, const char* name, const char* kind) {
  if (!name) Fail("the name of an ", kind, " is null");
  const auto found =
      std::ranges::find_if(ports, [&](const Port& port) { return port.name == name; });
  if (found == ports.end()) Fail("the model has no ", kind, " ", Quoted(name));
  return size_t(found - ports.begin());
}

std::string RecordedState(OrtSession* session) {
  if (std::optional<std::string> text = ort::MetadataEntry(session, ort::kStateKey)) return *text;
  const char *const key = ort::kAskStateOption, *const value = "1";
  ort::StateAnswer().clear();
  ort::Succeeded(api->SetEpDynamicOptions(session, &key, &value, 1));
  if (ort::StateAnswer().empty()) {
    Fail("the model records no state. Give its pairs, or have the model rewritten");
  }
  return ort::StateAnswer();
}

}  // namespace

void Port::Check(const Tensor& tensor, size_t skipped) const {
  if (tensor.type != type) {
    Fail(Quoted(name), " must be ", ToString(type), ", but is ", ToString(tensor.type));
  }
  if (CheckedBytes(type, tensor.dims) && !tensor.data) Fail(Quoted(name), " has no data");
  if (!has_shape) return;
  const Dims wanted = Dims(sizes).subspan(skipped);
  const auto fits = [](int64_t declared, int64_t size) { return declared < 0 || declared == size; };
  if (!std::ranges::equal(wanted, tensor.dims, fits)) {
    Fail(Quoted(name), " must have shape ", ToString(wanted), ", but has ", ToString(tensor.dims));
  }
}

Ports::Ports(OrtSession* session, std::span<const OrtRecurrentStatePair> given_pairs)
    : inputs(ReadPorts(session, api->SessionGetInputCount, api->SessionGetInputName,
                       api->SessionGetInputTypeInfo)),
      outputs(ReadPorts(session, api->SessionGetOutputCount, api->SessionGetOutputName,
                        api->SessionGetOutputTypeInfo)) {
  for (Port& port : ReadPorts(session, api->SessionGetOverridableInitializerCount,
                              api->SessionGetOverridableInitializerName,
                              api->SessionGetOverridableInitializerTypeInfo)) {
    inputs.emplace_back(std::move(port)).is_optional = true;
  }
  const auto add_pair = [&](const char* output, const char* input) {
    const StatePair pair{InputNamed(input), IndexOf(outputs, output, "output")};
    if (PairOfInput(pair.input)) Fail("two outputs feed ", Quoted(input));
    if (inputs[pair.input].type != outputs[pair.output].type)
      Fail(Quoted(output), " cannot feed ", Quoted(input), ", which is of another type");
    pairs.push_back(pair);
  };
  for (const auto& [output, input] : given_pairs) add_pair(output, input);
  try {
    const json recorded = pairs.empty() ? json::parse(RecordedState(session)) : json::object();
    for (const auto& [input, pair] : recorded.items())
      add_pair(pair.at("output").get<std::string>().c_str(), input.c_str());
    if (const std::optional<std::string> text = ort::MetadataEntry(session, ort::kTimingKey)) {
      const json timing = json::parse(*text);
      stride = std::max<int64_t>(timing.at("stride").get<int64_t>(), 1);
      for (const auto& [input, axis] : timing.at("inputs").items())
        time_axes[InputNamed(input.c_str())] = axis.get<size_t>();
    }
  } catch (const json::exception&) {
    Fail("the model's record of its state is damaged");
  }
  std::ranges::sort(pairs, {}, &StatePair::input);
  for (size_t output = 0; output < outputs.size(); ++output) {
    if (!std::ranges::count(pairs, output, &StatePair::output)) plain_outputs.push_back(output);
  }
}

size_t Ports::InputNamed(const char* name) const { return IndexOf(inputs, name, "input"); }

std::optional<size_t> Ports::PairOfInput(size_t input) const {
  const auto found = std::ranges::find(pairs, input, &StatePair::input);
  if (found == pairs.end()) return std::nullopt;
  return size_t(found - pairs.begin());
}

}  // namespace ort_recurrent::streams
