// A program that knows nothing of ort-recurrent. It loads a model through ORT's C API, runs it, and
// prints what it saw as JSON.
//
// Usage: host MODEL INPUTS OUTPUTS [OPTION=VALUE ...]
// `Apply` lists the options. Built with LOADS_BY_NAME, it loads the ORT that this macro names.
#if defined(LOADS_BY_NAME)
#include <dlfcn.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <sstream>
#include <thread>

#include "tensor_files.h"

namespace {

using Clock = std::chrono::steady_clock;
using Settings = std::multimap<std::string, std::string>;

const OrtApi* api;
OrtAllocator* allocator;

void Check(OrtStatus* status) {
  if (!status) return;
  std::fprintf(stderr, "host: %s\n", api->GetErrorMessage(status));
  std::exit(1);
}

double MicrosecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

std::pair<std::string, std::string> Split(const std::string& text) {
  const size_t sign = text.find('=');
  return {text.substr(0, sign), sign == text.npos ? "" : text.substr(sign + 1)};
}

OrtValue* ValueOf(const NamedTensor& tensor) {
  OrtValue* value;
  void* data;
  Check(api->CreateTensorAsOrtValue(allocator, tensor.shape.data(), tensor.shape.size(),
                                    tensor.type, &value));
  Check(api->GetTensorMutableData(value, &data));
  std::copy(tensor.data.begin(), tensor.data.end(), static_cast<char*>(data));
  return value;
}

NamedTensor TensorOf(const char* name, OrtValue* value) {
  NamedTensor tensor{name, {}, {}, {}};
  const int64_t* shape;
  size_t rank, bytes;
  const void* data;
  Check(api->GetTensorElementTypeAndShapeDataReference(value, &tensor.type, &shape, &rank));
  Check(api->GetTensorSizeInBytes(value, &bytes));
  Check(api->GetTensorData(value, &data));
  tensor.shape.assign(shape, shape + rank);
  tensor.data.assign(static_cast<const char*>(data), static_cast<const char*>(data) + bytes);
  return tensor;
}

// ORT takes wide characters on Windows.
using Path = std::filesystem::path;

std::string ContentOf(const Path& path) {
  std::stringstream file;
  file << std::ifstream(path, std::ios::binary).rdbuf();
  return file.str();
}

void AppendPlugin(OrtEnv* environment, OrtSessionOptions* options, const std::string& path) {
  const OrtEpDevice* const* devices;
  size_t count;
  Check(api->RegisterExecutionProviderLibrary(environment, "Plugin", Path(path).c_str()));
  Check(api->GetEpDevices(environment, &devices, &count));
  const auto device = std::find_if(devices, devices + count, [](const OrtEpDevice* each) {
    return std::string(api->EpDevice_EpName(each)) == "Plugin";
  });
  Check(api->SessionOptionsAppendExecutionProvider_V2(options, environment, device, 1, nullptr,
                                                      nullptr, 0));
}

void Apply(OrtEnv* environment, OrtSessionOptions* options, const std::string& word) {
  const auto [key, value] = Split(word);
  const auto [name, content] = Split(value);
  if (key == "library") Check(api->RegisterCustomOpsLibrary_V2(options, Path(value).c_str()));
  if (key == "plugin") AppendPlugin(environment, options, value);
  if (key == "threads") Check(api->SetIntraOpNumThreads(options, std::stoi(value)));
  if (key == "level")
    Check(api->SetSessionGraphOptimizationLevel(options, GraphOptimizationLevel(std::stoi(value))));
  if (key == "log") Check(api->SetSessionLogSeverityLevel(options, std::stoi(value)));
  if (key == "save") Check(api->SetOptimizedModelFilePath(options, Path(value).c_str()));
  if (key == "profile") Check(api->EnableProfiling(options, Path(value).c_str()));
  if (key == "config") Check(api->AddSessionConfigEntry(options, name.c_str(), content.c_str()));
  if (key == "size")
    Check(api->AddFreeDimensionOverrideByName(options, name.c_str(), std::stoi(content)));
  if (key == "file") {
    std::string& bytes = *new std::string(ContentOf(content));
    const Path own_name = name;
    const auto* const names = own_name.c_str();
    char* const data = bytes.data();
    const size_t size = bytes.size();
    Check(api->AddExternalInitializersFromFilesInMemory(options, &names, &data, &size, 1));
  }
  if (key == "weights" || key == "external_weights") {
    for (const NamedTensor& tensor : *new std::vector(ReadTensors(value))) {
      OrtMemoryInfo* memory;
      OrtValue* own;
      const char* const own_name = tensor.name.c_str();
      Check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
      Check(api->CreateTensorWithDataAsOrtValue(memory, const_cast<char*>(tensor.data.data()),
                                                tensor.data.size(), tensor.shape.data(),
                                                tensor.shape.size(), tensor.type, &own));
      Check(key == "weights" ? api->AddInitializer(options, own_name, own)
                             : api->AddExternalInitializers(options, &own_name, &own, 1));
    }
  }
}

OrtSession* Open(OrtEnv* environment, const OrtSessionOptions* options, const Path& path,
                 const Settings& settings) {
  OrtSession* session;
  OrtPrepackedWeightsContainer* container = nullptr;
  if (settings.count("container")) Check(api->CreatePrepackedWeightsContainer(&container));
  if (!settings.count("bytes")) {
    Check(container ? api->CreateSessionWithPrepackedWeightsContainer(environment, path.c_str(),
                                                                      options, container, &session)
                    : api->CreateSession(environment, path.c_str(), options, &session));
    return session;
  }
  const std::string bytes = ContentOf(path);
  Check(container ? api->CreateSessionFromArrayWithPrepackedWeightsContainer(
                        environment, bytes.data(), bytes.size(), options, container, &session)
                  : api->CreateSessionFromArray(environment, bytes.data(), bytes.size(), options,
                                                &session));
  return session;
}

std::string DeclaredShape(const OrtSession* session, size_t output) {
  OrtTypeInfo* type;
  const OrtTensorTypeAndShapeInfo* tensor;
  size_t rank;
  Check(api->SessionGetOutputTypeInfo(session, output, &type));
  Check(api->CastTypeInfoToTensorInfo(type, &tensor));
  Check(api->GetDimensionsCount(tensor, &rank));
  std::vector<int64_t> sizes(rank);
  Check(api->GetDimensions(tensor, sizes.data(), rank));
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// Runs a session again and again, and carries the outputs that "state=OUTPUT=INPUT" names.
struct Calls {
  Calls(OrtSession* own, const char* inputs_file, const Settings& settings)
      : session(own), given(ReadTensors(inputs_file)) {
    for (const NamedTensor& tensor : given) {
      input_names.push_back(tensor.name.c_str());
      inputs.push_back(ValueOf(tensor));
    }
    size_t count;
    Check(api->SessionGetOutputCount(session, &count));
    output_names.resize(count);
    outputs.resize(count);
    for (size_t i = 0; i < count; ++i)
      Check(api->SessionGetOutputName(session, i, allocator, &output_names[i]));
    for (auto [entry, end] = settings.equal_range("state"); entry != end; ++entry) {
      const auto [output, input] = Split(entry->second);
      carried.emplace_back(
          std::find(output_names.begin(), output_names.end(), output) - output_names.begin(),
          std::find(input_names.begin(), input_names.end(), input) - input_names.begin());
    }
  }

  void Run(const OrtRunOptions* options = nullptr) {
    for (const auto& [output, input] : carried) {
      if (outputs[output]) std::swap(outputs[output], inputs[input]);
    }
    for (OrtValue*& output : outputs) {
      api->ReleaseValue(output);
      output = nullptr;
    }
    Check(api->Run(session, options, input_names.data(), inputs.data(), inputs.size(),
                   output_names.data(), outputs.size(), outputs.data()));
  }

  OrtSession* session;
  std::vector<NamedTensor> given;
  std::vector<const char*> input_names;
  std::vector<char*> output_names;
  std::vector<OrtValue*> inputs, outputs;
  std::vector<std::pair<size_t, size_t>> carried;
};

// Returns the median time of a call.
double TimeCalls(Calls& calls, double seconds) {
  std::vector<double> times;
  for (const auto begin = Clock::now(); MicrosecondsSince(begin) < 1e6 * seconds;) {
    const auto start = Clock::now();
    calls.Run();
    times.push_back(MicrosecondsSince(start));
  }
  std::sort(times.begin(), times.end());
  return times.empty() ? 0 : times[times.size() / 2];
}

// Returns options whose run another thread stops after a moment.
OrtRunOptions* SoonStopped() {
  OrtRunOptions* options;
  Check(api->CreateRunOptions(&options));
  std::thread([options] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    Check(api->RunOptionsSetTerminate(options));
  }).detach();
  return options;
}

int CountThreads() {
  std::ifstream status("/proc/self/status");
  int count = 0;
  for (std::string word; status >> word;) {
    if (word == "Threads:") status >> count;
  }
  return count;
}

}  // namespace

int main(int count, char** arguments) {
#if defined(LOADS_BY_NAME)
  const auto get_base = reinterpret_cast<decltype(&OrtGetApiBase)>(
      dlsym(dlopen(LOADS_BY_NAME, RTLD_NOW), "OrtGetApiBase"));
#else
  const auto get_base = OrtGetApiBase;
#endif
  api = get_base()->GetApi(25);
  Settings settings;
  for (int i = 4; i < count; ++i) settings.insert(Split(arguments[i]));
  const auto number = [&](const char* key, double otherwise) {
    return settings.count(key) ? std::stod(settings.find(key)->second) : otherwise;
  };
  OrtEnv* environment = nullptr;
  const auto create_environment = [&] {
    Check(api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &environment));
  };
  if (!settings.count("late_environment")) create_environment();
  Check(api->GetAllocatorWithDefaultOptions(&allocator));

  const auto start = Clock::now();
  OrtSessionOptions* options = nullptr;
  if (!settings.count("no_options")) Check(api->CreateSessionOptions(&options));
  for (int i = 4; i < count; ++i) Apply(environment, options, arguments[i]);
  if (!environment) create_environment();
  for (int i = 1; i < number("sessions", 1); ++i)
    api->ReleaseSession(Open(environment, options, arguments[1], settings));
  OrtSession* const session = Open(environment, options, arguments[1], settings);
  const double load = MicrosecondsSince(start);
  api->ReleaseSessionOptions(options);

  Calls calls(session, arguments[2], settings);
  for (int i = 0; i < number("calls", 1); ++i)
    calls.Run(settings.count("stop") ? SoonStopped() : nullptr);
  std::vector<NamedTensor> results;
  std::string shapes;
  for (size_t i = 0; i < calls.outputs.size(); ++i) {
    results.push_back(TensorOf(calls.output_names[i], calls.outputs[i]));
    shapes += (i ? ", " : "") + DeclaredShape(session, i);
  }
  WriteTensors(arguments[3], results);
  const double call = TimeCalls(calls, number("seconds", 0));
  std::printf("{\"load\": %f, \"call\": %f, \"threads\": %d, \"shapes\": [%s]}\n", load, call,
              CountThreads(), shapes.c_str());
  api->ReleaseSession(session);
  api->ReleaseEnv(environment);
}
