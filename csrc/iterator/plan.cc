#include "iterator/plan.h"

#include <algorithm>

#include "iterator/instructions.h"

namespace ort_recurrent::iterator {
namespace {

constexpr int64_t kMaxChunkSteps = 128;

class Planner {
 public:
  Planner(const Program& program, const PlanRequest& request, int64_t chunk_steps, PoolSize& pool)
      : program_(program),
        request_(request),
        builder_(chunk_steps,
                 program.sliced.empty() && program.back_edges.empty() ? Stage::kOnce : Stage::kStep,
                 request.threads, pool) {
    plan_.chunk_steps = chunk_steps;
    plan_.ports.resize(program.input_count + program.outputs.size());
    for (size_t i = 0; i < program.input_count; ++i) BindInput(i);
    for (const SlicedInput& port : program.sliced) BindSlices(port);
    for (const BackEdge& edge : program.back_edges) BindState(edge);
    for (size_t i = 0; i < program.instructions.size(); ++i) Lower(i);
    for (size_t i = 0; i < program.outputs.size(); ++i) BindOutput(i);
    CloseBackEdges();
    plan_.arena_bytes = builder_.arena_bytes;
    plan_.tasks = std::move(builder_.tasks);
  }

  Plan& plan() { return plan_; }

  // A chunk's values should stay in L1, unless it has weights to read: then in L2, and in
  // proportion to them.
  int64_t BestChunkSteps() const {
    const kernels::Cpu& cpu = kernels::ThisCpu();
    const size_t weights = builder_.hoisted_weight_bytes;
    const size_t room = weights ? std::max(cpu.l2_bytes / 4, weights / 2) : cpu.l1_bytes / 2;
    const size_t fit = room / std::max<size_t>(builder_.chunk_bytes, 1);
    const size_t most = std::clamp<size_t>(fit, 1, kMaxChunkSteps), steps = size_t(plan_.steps);
    return int64_t(CeilDiv(steps, CeilDiv(steps, most)));
  }

 private:
  static View WholeTensor(size_t base, Dims shape) {
    View view;
    view.address.base = base;
    view.dims = {1};
    view.dims.insert(view.dims.end(), shape.begin(), shape.end());
    view.strides = ContiguousStrides(view.dims);
    return view;
  }

  void BindInput(size_t index) {
    const Tensor& tensor = request_.inputs[index];
    if (tensor.dims.size() > kMaxRank) {
      Fail("input ", index, " has rank ", tensor.dims.size(), ", past the limit of ", kMaxRank);
    }
    const bool converts = IsConverted(tensor.type);
    if (program_.is_read[index] && !converts && tensor.type != DataType::kFloat32) {
      Fail("input ", index, " must be float32, int32, int64 or bool, but is ",
           ToString(tensor.type));
    }
    View view = WholeTensor(1 + index, tensor.dims);
    view.has_slack = converts || request_.has_slack[index];
    const size_t bytes = size_t(CountOf(tensor.dims)) * sizeof(float);
    plan_.converted.push_back(converts ? builder_.Reserve(bytes) : Address{});
    registers_.push_back(view);
  }

  void BindSlices(const SlicedInput& port) {
    View& view = registers_[port.input];
    const size_t at = view.AxisAt(port.axis);
    const int64_t size = view.dims[at];
    const int64_t start = port.start < 0 ? port.start + size : port.start;
    const int64_t end = port.end < 0 ? port.end + size : port.end;
    const int64_t span = size ? (port.stride < 0 ? start - end : end - start) + 1 : 0;
    if (size &&
        (std::min(start, end) < 0 || std::max(start, end) >= size || span < port.part_size)) {
      Fail("input ", port.input, " has ", size, " entries on axis ", port.axis,
           ", which hold no part of ", port.part_size, " from ", port.start, " to ", port.end);
    }
    const int64_t steps = size ? (span - port.part_size) / std::abs(port.stride) + 1 : 0;
    if (steps > program_.max_steps) {
      Fail("it may have ", program_.max_steps, " steps at most, but has ", steps);
    }
    if (&port != &program_.sliced[0] && steps != plan_.steps) {
      Fail("input ", port.input, " gives ", steps, " steps, but input ", program_.sliced[0].input,
           " gives ", plan_.steps);
    }
    plan_.steps = steps;
    // Going backwards, `start` is the first part's last entry.
    const int64_t first = port.stride < 0 ? start - port.part_size + 1 : start;
    Plan::Port& moving = plan_.ports[port.input];
    moving = {steps ? first * view.strides[at] : 0, steps > 1 ? port.stride * view.strides[at] : 0};
    view.stage = Stage::kChunk;
    view.dims[0] = plan_.chunk_steps;
    view.strides[0] = moving.stride;
    view.dims[at] = port.part_size;
    CountOf(view.dims);
    if (!port.keeps_axis) view = view.WithoutAxis(at);
  }

  void BindState(const BackEdge& edge) {
    View& view = registers_[edge.input];
    view = builder_.Copied(view);
    view.stage = Stage::kStep;
    view.is_state = true;
  }

  void Lower(size_t index) {
    const Instruction& instruction = program_.instructions[index];
    try {
      Lowering lowering(instruction, builder_, registers_);
      instruction.opcode.lower(lowering);
    } catch (const std::invalid_argument& error) {
      Fail("instruction ", index, " (", instruction.name, "): ", error.what());
    }
    for (const int64_t operand : instruction.operands) {
      if (operand >= 0 && program_.last_reader[size_t(operand)] == index)
        registers_[size_t(operand)].lease.reset();
    }
  }

  // A value that is still there once the back edges have been taken.
  View Lasting(size_t source) {
    const View& view = registers_[source];
    return lasting_.emplace_back((view.is_state ? builder_.Copied(view) : view).ForStep());
  }

  void BindOutput(size_t index) {
    const OutputPort& port = program_.outputs[index];
    const size_t place = program_.input_count + index;
    Ints& shape = plan_.output_shapes.emplace_back();
    if (port.kind == OutputPort::kLast) {
      const View value = Lasting(port.source);
      shape = value.Shape();
      plan_.last_tasks.push_back(Builder::CopyTask(value, WholeTensor(1 + place, shape)));
    } else if (port.kind == OutputPort::kConcatenated) {
      View value = registers_[port.source];
      if (port.adds_axis) value = value.WithAxis(value.WithAxis(1).AxisAt(port.axis));
      const size_t at = value.AxisAt(port.axis);
      shape = value.Shape();
      shape[at - 1] = int64_t(CheckedProduct(size_t(shape[at - 1]), size_t(plan_.steps)));
      View out = WholeTensor(1 + place, shape).Narrowed(at, 0, value.dims[at]);
      const int64_t stride = plan_.steps ? out.strides[at] * value.dims[at] : 0;
      plan_.ports[place] =
          port.reversed ? Plan::Port{(plan_.steps - 1) * stride, -stride} : Plan::Port{0, stride};
      out.stage = Stage::kChunk;
      out.dims[0] = plan_.chunk_steps;
      out.strides[0] = plan_.ports[place].stride;
      builder_.Copy(value, value.stage == Stage::kStep ? out.ForStep() : out);
    }
  }

  void CloseBackEdges() {
    std::vector<View> next;
    for (const BackEdge& edge : program_.back_edges) next.push_back(Lasting(edge.source));
    for (size_t i = 0; i < next.size(); ++i) {
      View state = registers_[program_.back_edges[i].input];
      if (state.Shape() != next[i].Shape()) {
        plan_.is_steady = false;
        state = lasting_.emplace_back(builder_.Allocate(Stage::kStep, next[i].Shape()));
      }
      builder_.Copy(next[i], state);
      plan_.states.push_back({state.address, state.Shape()});
    }
  }

  const Program& program_;
  const PlanRequest& request_;
  Builder builder_;
  std::vector<View> registers_;
  std::vector<View> lasting_;
  Plan plan_;
};

}  // namespace

Plan MakePlan(const Program& program, const PlanRequest& request, PoolSize& pool_size) {
  Planner single(program, request, 1, pool_size);
  if (!single.plan().is_steady || single.plan().steps <= 1) return std::move(single.plan());
  return std::move(Planner(program, request, single.BestChunkSteps(), pool_size).plan());
}

}  // namespace ort_recurrent::iterator
