#include "iterator/tensor_iterator.h"

#include <algorithm>

namespace ort_recurrent::iterator {
namespace {

constexpr int64_t kLargestKeptConstant = 1 << 16;
constexpr size_t kCachedPlans = 16;

void ToFloats(const Tensor& tensor, float* out) {
  const auto convert = [&](auto* values) {
    std::transform(values, values + CountOf(tensor.dims), out, [](auto v) { return float(v); });
  };
  if (tensor.type == DataType::kInt32) return convert(static_cast<const int32_t*>(tensor.data));
  if (tensor.type == DataType::kInt64) return convert(static_cast<const int64_t*>(tensor.data));
  if (tensor.type == DataType::kBool) return convert(static_cast<const uint8_t*>(tensor.data));
  convert(static_cast<const float*>(tensor.data));
}

void RunAll(const std::vector<Task>& tasks, const Frame& frame) {
  for (const Task& task : tasks) task(frame);
}

// Runs steps [begin, end). `starts` has each input's and output's first element.
void RunSteps(const Plan& plan, int64_t begin, int64_t end, float* const* starts, Frame& frame) {
  const auto move_to = [&](int64_t step) {
    for (size_t i = 0; i < plan.ports.size(); ++i) {
      const Plan::Port& port = plan.ports[i];
      frame.bases[1 + i] = starts[i] ? starts[i] + port.offset + step * port.stride : nullptr;
    }
  };
  move_to(begin);
  frame.step = 0;
  RunAll(plan.tasks[size_t(Stage::kOnce)], frame);
  for (int64_t step = begin; step < end;) {
    // Every chunk has the same length, so the last one may go back over a few steps.
    const int64_t first = std::min(step, plan.steps - plan.chunk_steps);
    if (first != begin) move_to(first);
    RunAll(plan.tasks[size_t(Stage::kChunk)], frame);
    for (; step < std::min(end, first + plan.chunk_steps); ++step) {
      frame.step = step - first;
      RunAll(plan.tasks[size_t(Stage::kStep)], frame);
      frame.backwards = !frame.backwards;
    }
  }
}

}  // namespace

TensorIterator::TensorIterator(const Attributes& attributes, std::span<const Tensor> constants,
                               size_t outputs)
    : program_(attributes, constants, outputs), has_slack_(constants.size()) {
  for (size_t i = 0; i < constants.size(); ++i) {
    const Tensor& tensor = constants[i];
    if (!program_.is_read[i] || (tensor.type != DataType::kFloat32 && !IsConverted(tensor.type)))
      continue;
    const int64_t count = CountOf(tensor.dims);
    if (count > kLargestKeptConstant) continue;
    std::vector<float> values(size_t(count) + kernels::kMaxVectorBytes / sizeof(float));
    ToFloats(tensor, values.data());
    kept_.push_back({i, {tensor.dims.begin(), tensor.dims.end()}, std::move(values)});
    has_slack_[i] = true;
  }
}

std::shared_ptr<const Plan> TensorIterator::PlanFor(std::span<const Tensor> inputs,
                                                    size_t threads) const {
  Ints key;
  key.reserve(64);
  key.push_back(int64_t(threads));
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!Needs(i)) continue;
    key.insert(key.end(), {int64_t(inputs[i].type), int64_t(inputs[i].dims.size())});
    key.insert(key.end(), inputs[i].dims.begin(), inputs[i].dims.end());
  }
  // A kept constant that is a state changes its shape like any other.
  for (const BackEdge& edge : program_.back_edges) {
    key.push_back(int64_t(inputs[edge.input].dims.size()));
    key.insert(key.end(), inputs[edge.input].dims.begin(), inputs[edge.input].dims.end());
  }
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(plans_, key, &CachedPlan::key);
    if (found != plans_.end()) {
      std::rotate(plans_.begin(), found, found + 1);
      return plans_.front().plan;
    }
  }
  auto plan =
      std::make_shared<const Plan>(MakePlan(program_, {inputs, has_slack_, threads}, pool_size_));
  const std::lock_guard lock(mutex_);
  if (plans_.size() == kCachedPlans) plans_.pop_back();
  plans_.insert(plans_.begin(), {std::move(key), plan});
  return plan;
}

void TensorIterator::Run(std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool) const {
  for (const KeptConstant& kept : kept_) {
    inputs[kept.input] = {DataType::kFloat32, kept.values.data(), kept.dims};
  }
  const size_t threads = pool ? pool_size_.Expected() : 1;
  const size_t output_count = program_.outputs.size(), ports = inputs.size() + output_count;
  std::vector<float*> pointers(2 * ports + 1);
  float** const starts = pointers.data() + ports + 1;
  Frame frame{pointers.data(), 0, pool, start_backwards_.load(std::memory_order_relaxed)};
  const auto allocate = [&](size_t output, Dims shape) {
    return starts[inputs.size() + output] = static_cast<float*>(outputs.Allocate(output, shape));
  };

  // One round, unless a step changes a state's shape: then that state, copied out, starts the next.
  std::shared_ptr<const Plan> plan, previous;
  std::vector<std::vector<float>> carried;
  for (int64_t step = 0;; previous = plan) {
    try {
      plan = PlanFor(inputs, threads);
    } catch (const std::invalid_argument&) {
      // A body that never runs cannot fail.
      const auto is_empty = [&](const SlicedInput& port) {
        const Dims dims = inputs[port.input].dims;
        const size_t axis = size_t(port.axis < 0 ? port.axis + int64_t(dims.size()) : port.axis);
        return axis < dims.size() && dims[axis] == 0;
      };
      const auto is_state = [](const OutputPort& port) { return port.kind == OutputPort::kState; };
      if (program_.sliced.empty() || !std::ranges::all_of(program_.sliced, is_empty) ||
          !std::ranges::all_of(program_.outputs, is_state)) {
        throw;
      }
      Plan idle;
      idle.steps = 0;
      plan = std::make_shared<const Plan>(std::move(idle));
    }
    const int64_t end = plan->is_steady ? plan->steps : std::min(step + 1, plan->steps);
    for (size_t i = 0; i < output_count; ++i) {
      const OutputPort::Kind kind = program_.outputs[i].kind;
      if (kind == OutputPort::kLast && end == 0)
        Fail("output ", i, " has no last step to come from");
      if (kind == OutputPort::kLast ? end == plan->steps
                                    : kind == OutputPort::kConcatenated && !previous) {
        allocate(i, plan->output_shapes[i]);
      } else if (kind == OutputPort::kConcatenated &&
                 plan->output_shapes[i] != previous->output_shapes[i]) {
        Fail("the parts of output ", i, " change their shape at step ", step);
      }
    }

    const Scratch arena(plan->arena_bytes);
    frame.bases[0] = reinterpret_cast<float*>(arena.data());
    if (end > 0) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        const bool converts = IsConverted(inputs[i].type);
        starts[i] = converts ? frame.bases[0] + plan->converted[i].offset
                             : static_cast<float*>(const_cast<void*>(inputs[i].data));
        if (converts) ToFloats(inputs[i], starts[i]);
      }
      RunSteps(*plan, step, end, starts, frame);
      for (size_t i = 0; i < plan->states.size(); ++i) {
        const Plan::State& state = plan->states[i];
        inputs[program_.back_edges[i].input] = {DataType::kFloat32, state.address.In(frame),
                                                state.shape};
      }
    }
    step = end;
    if (step == plan->steps) {
      if (step > 0) RunAll(plan->last_tasks, frame);
      for (size_t i = 0; i < output_count; ++i) {
        if (program_.outputs[i].kind != OutputPort::kState) continue;
        const Tensor& state = inputs[program_.back_edges[program_.outputs[i].source].input];
        ToFloats(state, allocate(i, state.dims));
      }
      start_backwards_.store(frame.backwards, std::memory_order_relaxed);
      return;
    }
    carried.resize(plan->states.size());
    for (size_t i = 0; i < carried.size(); ++i) {
      Tensor& state = inputs[program_.back_edges[i].input];
      carried[i].resize(size_t(CountOf(state.dims)));
      ToFloats(state, carried[i].data());
      state.data = carried[i].data();
    }
  }
}

}  // namespace ort_recurrent::iterator
