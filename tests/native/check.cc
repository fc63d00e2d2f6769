// The kernels and the threaded driver against scalar double arithmetic, for where Python does not
// go: under qemu for Arm, and under ThreadSanitizer.
#include <cmath>
#include <cstdio>
#include <random>

#include "kernels/arrays.h"
#include "program/tensor_iterator.h"
#include "rnn/layer.h"
#include "support.h"

namespace ort_recurrent::testing {
namespace {

std::mt19937 generator(0);
int failures = 0, checks = 0;

void Expect(bool holds, const std::string& what) {
  ++checks;
  if (!holds) std::printf("FAILED %d: %s\n", ++failures, what.c_str());
}

// Low enough for int16 that any block of weights keeps its bound.
double TopLevel(DataType type) { return type == DataType::kInt8 ? 127 : 2800; }

// A tensor, and the values that it holds after rounding to its type.
struct Values {
  Values(DataType type, Ints dims, double scale)
      : tensor(type, std::move(dims)), exact(tensor.count) {
    for (size_t i = 0; i < exact.size(); ++i) {
      float value = float(std::uniform_real_distribution(-scale, scale)(generator));
      if (type == DataType::kInt8) {
        tensor.As<int8_t>()[i] = int8_t(value / scale * TopLevel(type));
        exact[i] = tensor.As<int8_t>()[i] * scale / TopLevel(type);
      } else if (type == DataType::kInt16) {
        tensor.As<int16_t>()[i] = int16_t(value / scale * TopLevel(type));
        exact[i] = tensor.As<int16_t>()[i] * scale / TopLevel(type);
      } else if (type == DataType::kFloat64) {
        exact[i] = tensor.As<double>()[i] = value;
      } else {
        WriteValues(&value, 1, type, &tensor.bytes[i * SizeOf(type)], 1);
        ReadValues(type, &tensor.bytes[i * SizeOf(type)], 1, 1, &value);
        exact[i] = value;
      }
    }
  }

  OwnedTensor tensor;
  std::vector<double> exact;
};

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Case {
  std::string op;
  bool linear_before_reset;
  int64_t steps, rows, inputs, hidden, directions;
  DataType weights;
  bool clips, constant;
};

// Y as [N, D, T, H], for rows of the given lengths.
std::vector<double> Reference(const Case& c, const Values& x, const Values& w, const Values& r,
                              const int32_t* lengths) {
  const size_t h_size = size_t(c.hidden), i_size = size_t(c.inputs),
               width = size_t(w.tensor.dims[1]);
  std::vector<double> y(size_t(c.rows * c.directions * c.steps) * h_size);
  for (int64_t n = 0; n < c.rows; ++n) {
    for (int64_t d = 0; d < c.directions; ++d) {
      std::vector<double> h(h_size), cell(h_size), gated(h_size), next(h_size);
      for (int64_t k = 0; k < lengths[n]; ++k) {
        const int64_t t = d ? lengths[n] - 1 - k : k;
        const auto dot = [&](const Values& m, size_t gate, size_t j, const double* v, size_t size) {
          double sum = 0;
          for (size_t i = 0; i < size; ++i)
            sum += m.exact[(size_t(d) * width + gate * h_size + j) * size + i] * v[i];
          return sum;
        };
        const auto wx = [&](size_t gate, size_t j) {
          return dot(w, gate, j, &x.exact[size_t(n * c.steps + t) * i_size], i_size);
        };
        const auto clip = [&](double v) {
          return c.clips ? std::fmin(std::fmax(v, -0.5), 0.5) : v;
        };
        const auto sum = [&](size_t gate, size_t j) {
          return clip(wx(gate, j) + dot(r, gate, j, h.data(), h_size));
        };
        for (size_t j = 0; c.op == "GRU" && j < h_size; ++j) gated[j] = Sigmoid(sum(1, j)) * h[j];
        for (size_t j = 0; j < h_size; ++j) {
          if (c.op == "LSTM") {
            cell[j] = Sigmoid(sum(0, j)) * cell[j] + Sigmoid(sum(1, j)) * std::tanh(sum(2, j));
            next[j] = Sigmoid(sum(3, j)) * std::tanh(cell[j]);
          } else if (c.op == "GRU") {
            const double recurrent = c.linear_before_reset
                                         ? Sigmoid(sum(1, j)) * dot(r, 2, j, h.data(), h_size)
                                         : dot(r, 2, j, gated.data(), h_size);
            next[j] = std::lerp(std::tanh(clip(wx(2, j) + recurrent)), h[j], Sigmoid(sum(0, j)));
          } else {
            next[j] = std::tanh(sum(0, j));
          }
        }
        h = next;
        std::ranges::copy(h, &y[size_t((n * c.directions + d) * c.steps + t) * h_size]);
      }
    }
  }
  return y;
}

void CheckLayer(const Case& c) {
  const std::string name =
      Join(c.op, " T=", c.steps, " N=", c.rows, " H=", c.hidden, " ", ToString(c.weights));
  AttributeMap attributes = {
      {"direction", std::string(c.directions == 2 ? "bidirectional" : "forward")}};
  if (c.linear_before_reset) attributes["linear_before_reset"] = int64_t{1};
  if (c.clips) attributes["clip"] = 0.5f;
  Layer layer(Spec(*FindRecurrentOp(c.op + "Sequence"), AttributesOf(attributes)));
  const bool is_double = c.weights == DataType::kFloat64;
  const DataType type = is_double ? c.weights : DataType::kFloat32;
  const int64_t width = int64_t(layer.spec().gates()) * c.hidden;
  const double scale = 1 / std::sqrt(double(c.hidden + c.inputs));
  Values x(type, {c.rows, c.steps, c.inputs}, 1);
  const Values w(c.weights, {c.directions, width, c.inputs}, scale),
      r(c.weights, {c.directions, width, c.hidden}, scale);
  OwnedTensor scales(DataType::kFloat32, {c.directions, width}),
      lengths(DataType::kInt32, {c.rows});
  std::fill_n(scales.As<float>(), scales.count, float(scale / TopLevel(c.weights)));
  for (int64_t n = 0; n < c.rows; ++n)
    lengths.As<int32_t>()[n] = int32_t(n ? generator() % uint32_t(c.steps + 1) : c.steps);
  Inputs inputs;
  inputs[kX] = x.tensor, inputs[kW] = w.tensor, inputs[kR] = r.tensor, inputs[kLengths] = lengths;
  if (IsQuantized(c.weights)) inputs[kWScale] = inputs[kRScale] = scales;
  if (c.constant) layer.PackConstants(inputs, {});

  const auto run = [&](size_t threads) {
    Pool pool(threads);
    OwnedOutputs outputs;
    layer.Run(inputs, outputs, threads ? &pool : nullptr);
    return outputs.tensors[0];
  };
  const auto at = [&](OwnedTensor& y, size_t i) {
    return is_double ? y.As<double>()[i] : y.As<float>()[i];
  };
  OwnedTensor y = run(0);
  const std::vector<double> expected = Reference(c, x, w, r, lengths.As<int32_t>());
  const double tolerance = c.weights == DataType::kInt8    ? 1e-2
                           : c.weights == DataType::kInt16 ? 5e-4
                           : is_double                     ? 1e-13
                                                           : 2e-6;
  size_t wrong = 0;
  for (size_t i = 0; i < expected.size(); ++i)
    wrong += !(std::fabs(at(y, i) - expected[i]) < tolerance);
  Expect(wrong == 0, name);

  // Several callers at once, each with a pool that runs in turn, side by side or overfull.
  bool same[3];
  std::vector<std::thread> callers;
  for (const size_t i : {0, 1, 2})
    callers.emplace_back([&, i] { same[i] = run(1 + i * i).bytes == y.bytes; });
  for (std::thread& caller : callers) caller.join();
  Expect(same[0] && same[1] && same[2], name + " on threads");

  is_double ? x.tensor.As<double>()[0] = NAN : x.tensor.As<float>()[0] = NAN;
  y = run(0);
  Expect(std::isnan(at(y, 0)), name + " with NaN");
}

void CheckArrays() {
  const std::map<std::string, double (*)(double)> functions = {
      {"Exp", std::exp},
      {"Log", std::log},
      {"Erf", std::erf},
      {"Atan", std::atan},
      {"Tanh", std::tanh},
      {"Sigmoid", Sigmoid},
      {"Sqrt", std::sqrt},
      {"Relu", [](double x) { return x < 0 ? 0 : x; }},
      {"Softplus", [](double x) { return std::log1p(std::exp(x)); }}};
  std::vector<float> in(2048), out(in.size());
  for (size_t i = 0; i < in.size(); ++i) in[i] = i ? (float(i) - 1000) / 25 : NAN;
  const kernels::ArrayKernels& arrays = *kernels::ThisCpu().target->arrays;
  void* const operands[] = {out.data(), in.data()};
  for (const kernels::ElementwiseKernel* map = arrays.elementwise; map->name; ++map) {
    if (!functions.contains(map->name)) continue;
    map->run({1, in.size(), 0, {}, 0, 0}, operands);
    size_t wrong = 0;
    for (size_t i = 0; i < in.size(); ++i) {
      const double exact = functions.at(map->name)(in[i]);
      wrong += !(std::isnan(exact)
                     ? std::isnan(out[i])
                     : out[i] == exact || std::fabs(out[i] - exact) <= 1e-6 * std::fabs(exact));
    }
    Expect(wrong == 0, map->name);
  }
  const std::map<std::string, float> totals = {{"ReduceSum", 28},
                                               {"ReduceSumSquare", 140},
                                               {"ReduceProd", 5040},
                                               {"ReduceMax", 7},
                                               {"ReduceMin", 1}};
  std::ranges::copy(Floats{3, 1, 2, 4, 5, 7, 6, 99}, in.begin());
  for (const kernels::ReductionKernel* reduction = arrays.reductions; reduction->name;
       ++reduction) {
    reduction->along_rows({1, 7, 0, 0, 1}, operands);
    Expect(out[0] == totals.at(reduction->name), Join(reduction->name, " along a row"));
    out[0] = 0;
    reduction->across_taps({1, 1, 0, 0, {}, {}, {1, 0, 0}, {7, 1, 0}, 1, {}}, operands);
    Expect(out[0] == totals.at(reduction->name), Join(reduction->name, " across taps"));
  }
}

// A padded convolution, a Relu, a depthwise one and a transposed result: large enough for blocks.
// Two callers share its plans, and meet the lengths in opposite orders.
void CheckProgram(int64_t rows, int64_t inputs, int64_t outputs, const Ints& lengths,
                  bool row_by_row = false) {
  std::vector<Values> xs;
  for (const int64_t length : lengths)
    xs.emplace_back(DataType::kFloat32, Ints{rows, inputs, length}, 1);
  const Values w(DataType::kFloat32, {outputs, inputs, 3}, 0.3),
      v(DataType::kFloat32, {outputs, 1, 2}, 1);
  AttributeMap attributes = {{"instructions", Strings{"Conv", "Relu", "Conv"}},
                             {"operands", Ints{2, 0, 1, 1, 3, 2, 4, 2}},
                             {"integers", Ints{6, 1, 0, 1, 1, 1, 1, 0, 6, outputs, 0, 1, 1, 0, 0}},
                             {"floats", Floats(6)}};
  if (row_by_row) {
    attributes["sliced_inputs"] = Ints{0, 0, 0, -1, 1, 1, 1};
    attributes["concatenated_outputs"] = Ints{0, 5, 0, 1, 0};
  } else {
    attributes["last_outputs"] = Ints{0, 5};
  }
  const Tensor constants[] = {{}, w.tensor, v.tensor};
  const program::TensorIterator iterator(AttributesOf(attributes), constants, 1);
  const auto finished = [&](const Values& x, int64_t n, int64_t m, int64_t t) {
    const int64_t length = x.tensor.dims[2];
    double sum = 0;
    for (int64_t c = 0; c < inputs; ++c) {
      for (int64_t at = std::max<int64_t>(t - 1, 0); at < std::min(t + 2, length); ++at) {
        sum += x.exact[size_t((n * inputs + c) * length + at)] *
               w.exact[size_t((m * inputs + c) * 3 + at - t + 1)];
      }
    }
    return std::max(sum, 0.0);
  };
  size_t wrong[2] = {};
  const auto run = [&](size_t caller, const Values& x) {
    const int64_t length = x.tensor.dims[2];
    Pool pool(1 + 2 * caller);
    OwnedOutputs results;
    Tensor given[] = {x.tensor};
    iterator.Run(given, results, &pool);
    const float* y = results.tensors[0].As<float>();
    for (int64_t i = 0; i < rows * outputs * (length - 1); ++i) {
      const int64_t t = i % (length - 1), m = i / (length - 1) % outputs,
                    n = i / (length - 1) / outputs;
      const double exact = finished(x, n, m, t) * v.exact[size_t(2 * m)] +
                           finished(x, n, m, t + 1) * v.exact[size_t(2 * m + 1)];
      wrong[caller] += !(std::fabs(y[i] - exact) < 1e-5);
    }
  };
  std::thread other([&] {
    for (auto x = xs.rbegin(); x != xs.rend(); ++x) run(1, *x);
  });
  for (const Values& x : xs) run(0, x);
  other.join();
  Expect(wrong[0] + wrong[1] == 0, Join("convolutions of ", inputs, " to ", outputs, " channels"));
}

// Works out a random formula of two sizes. Wherever its class binds, plain integers must give the
// same values, and the same answers to its comparisons.
void CheckSizeClasses() {
  using program::Size;
  const auto formulas = [](uint32_t seed, const Size& a, const Size& b) {
    std::mt19937 choices(seed);
    std::vector<Size> values = {a, b, int64_t(choices() % 9) - 4, int64_t(choices() % 9)};
    for (int i = 0; i < 8; ++i) {
      const Size x = values[choices() % values.size()], y = values[choices() % values.size()];
      switch (choices() % 9) {
        case 0:
          values.push_back(x + y);
          break;
        case 1:
          values.push_back(x - y);
          break;
        case 2:
          values.push_back(x * values[choices() % 4]);
          break;
        case 3:
          values.push_back(y == 0 ? x : x / y);
          break;
        case 4:
          values.push_back(y == 0 ? x : x % y);
          break;
        case 5:
          values.push_back(Lesser(x, y));
          break;
        case 6:
          values.push_back(Greater(x, y));
          break;
        case 7:
          values.push_back(x < y);
          break;
        default:
          values.push_back(x == y);
      }
    }
    return values;
  };
  size_t bound = 0, wrong = 0;
  const auto draw = [] { return Ints{int64_t(generator() % 25) - 5, int64_t(generator() % 25)}; };
  for (uint32_t seed = 0; seed < 2000; ++seed) {
    program::SizeClass sizes;
    const Ints sample = draw();
    const Size a = sizes.Given(0, sample[0]), b = sizes.Given(1, sample[1]);
    const std::vector<Size> values = formulas(seed, a, b);
    sizes.Close();
    wrong += !sizes.Bind(sample);
    for (int trial = 0; trial < 10; ++trial) {
      const Ints given = draw();
      const std::optional<program::RealSizes> real = sizes.Bind(given);
      if (!real) continue;
      ++bound;
      wrong += (*real)(values) != program::RealSizes()(formulas(seed, given[0], given[1]));
    }
  }
  Expect(wrong == 0, "sizes that are bound");
  Expect(bound > 10000, "classes hold most sizes");
}

// It must do as a vector does, both within its own room and past it.
void CheckShortList() {
  ShortList<int, 3> list;
  std::vector<int> expected;
  size_t wrong = 0;
  for (int i = 0; i < 2000; ++i) {
    const ptrdiff_t place = ptrdiff_t(generator() % (expected.size() + 1));
    if (i % 50 == 0) {
      list.resize(size_t(i % 7), i), expected.resize(size_t(i % 7), i);
    } else if (place == std::ssize(expected) || generator() % 3) {
      list.insert(list.begin() + place, i % 5), expected.insert(expected.begin() + place, i % 5);
    } else if (i % 4) {
      list.erase(list.begin() + place), expected.erase(expected.begin() + place);
    } else {
      list.remove(i % 5), std::erase(expected, i % 5);
    }
    const ShortList<int, 3> copy = list;
    list = {i};
    list = copy;
    wrong += !std::ranges::equal(list, expected);
  }
  Expect(wrong == 0, "a short list");
}

}  // namespace
}  // namespace ort_recurrent::testing

int main() {
  using namespace ort_recurrent;
  using namespace ort_recurrent::testing;
  // Each reaches other tiles or another schedule: steps, rows, inputs, hidden units, directions.
  const int64_t sizes[][5] = {{3, 1, 1, 1, 1},     {4, 2, 5, 19, 2},    {2, 3, 37, 33, 1},
                              {1, 1, 270, 170, 1}, {6, 1, 9, 170, 1},   {90, 1, 99, 12, 1},
                              {3, 23, 7, 21, 2},   {2, 21, 260, 130, 1}};
  int count = 0;
  for (const auto& s : sizes) {
    for (const DataType weights : {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16,
                                   DataType::kInt16, DataType::kInt8, DataType::kFloat64}) {
      for (int repeat = 0; repeat < 2; ++repeat, ++count) {
        // Each size moves every type on to other ops.
        const size_t op = size_t(count + count / 12) % 4;
        const char* ops[] = {"LSTM", "GRU", "GRU", "RNN"};
        CheckLayer({ops[op], op == 1, s[0], s[1], s[2], s[3], s[4], weights, count % 7 == 0,
                    count % 3 != 0});
      }
    }
  }
  CheckArrays();
  CheckShortList();
  CheckSizeClasses();
  CheckProgram(1, 3, 2, {37, 2, 3, 38, 16, 300});
  CheckProgram(2, 7, 19, {6, 7, 19, 2});
  CheckProgram(41, 9, 70, {33, 5, 20});
  CheckProgram(41, 9, 70, {33, 5, 20}, true);
  CheckProgram(300, 9, 5, {20}, true);  // with its steps in the lanes
  std::printf("%s: %d of %d checks passed\n", kernels::ThisCpu().target_name, checks - failures,
              checks);
  return failures != 0;
}
