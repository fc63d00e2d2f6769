// Uses the op library from C++, with no Python. It runs a standard model on a whole sequence, then
// the same model, as `ort-recurrent optimize --streamable` wrote it, a frame at a time.
//
// Usage: host LIBRARY MODEL STREAMABLE_MODEL
// The model's one input and first output are float32, of shape [steps, 1, features].
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

namespace {

constexpr int64_t kSteps = 50;

// A tensor of zeros for an input, with `first` as the size of its first axis if that is free.
Ort::Value Zeros(const Ort::Session& session, size_t input, int64_t first) {
  const Ort::TypeInfo type = session.GetInputTypeInfo(input);
  std::vector<int64_t> shape = type.GetTensorTypeAndShapeInfo().GetShape();
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = shape[i] >= 0 ? shape[i] : i ? 1 : first;
  Ort::Value value =
      Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(),
                               type.GetTensorTypeAndShapeInfo().GetElementType());
  std::fill_n(static_cast<char*>(value.GetTensorMutableRawData()), value.GetTensorSizeInBytes(), 0);
  return value;
}

std::vector<Ort::Value> Run(Ort::Session& session, const std::vector<Ort::Value>& inputs) {
  const std::vector<std::string> names[] = {session.GetInputNames(), session.GetOutputNames()};
  std::vector<const char*> pointers[2];
  for (int side : {0, 1}) {
    for (const std::string& name : names[side]) pointers[side].push_back(name.c_str());
  }
  return session.Run({}, pointers[0].data(), inputs.data(), inputs.size(), pointers[1].data(),
                     pointers[1].size());
}

size_t Count(const Ort::Value& value) {
  return value.GetTensorTypeAndShapeInfo().GetElementCount();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 4) return std::fputs("usage: host LIBRARY MODEL STREAMABLE_MODEL\n", stderr), 2;
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);  // the one line

  Ort::Session whole(environment, arguments[2], options);
  std::vector<Ort::Value> sequence;
  sequence.push_back(Zeros(whole, 0, kSteps));
  float* x = sequence[0].GetTensorMutableData<float>();
  for (size_t i = 0; i < Count(sequence[0]); ++i) x[i] = std::sin(static_cast<float>(i));
  const std::vector<Ort::Value> expected = Run(whole, sequence);

  // The state follows the model's own inputs and outputs, in the same order, and starts at zero.
  Ort::Session streaming(environment, arguments[3], options);
  std::vector<Ort::Value> inputs;
  for (size_t i = 0; i < streaming.GetInputCount(); ++i) inputs.push_back(Zeros(streaming, i, 1));
  const float* wanted = expected[0].GetTensorData<float>();
  int wrong = 0;
  for (int64_t step = 0; step < kSteps; ++step, x += Count(inputs[0])) {
    std::copy_n(x, Count(inputs[0]), inputs[0].GetTensorMutableData<float>());
    std::vector<Ort::Value> outputs = Run(streaming, inputs);
    std::move(outputs.begin() + static_cast<ptrdiff_t>(expected.size()), outputs.end(),
              inputs.begin() + 1);
    for (size_t i = 0; i < Count(outputs[0]); ++i) {
      wrong += !(std::fabs(outputs[0].GetTensorData<float>()[i] - *wanted++) < 1e-5f);
    }
  }
  std::printf("ONNX Runtime %s: %d values differ between the frames and the whole\n",
              Ort::GetVersionString().c_str(), wrong);
  return wrong != 0;
} catch (const Ort::Exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
