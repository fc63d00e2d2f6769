// The kernel of a recurrent layer inside a program.
#include "program/run/kernel_makers.h"
#include "rnn/driver.h"

namespace ort_recurrent::program {

Kernel MakeKernel(const Recurring& layer, KernelRequest& request) {
  const Task& task = request.task;
  const Nest::Loop rows = request.nest.TakeRows();
  Sequence<float> planned = *layer.sequence;
  planned.rows = size_t(rows.count);
  planned.steps = size_t(request.real(layer.steps));
  for (size_t i = 0; i < task.operands.size(); ++i) {
    const Ints own = request.real(SizeSpan(task.operands[i].strides).subspan(task.loop_axes));
    // Lowering has made the inputs' features contiguous, but a result lies as its layout says.
    const int64_t by_feature = task.operands[i].dims.back().sample() > 1 ? own[2] : 1;
    if (layer.roles[i]) {
      (planned.*layer.roles[i]).strides = {own[0], own[1], rows.strides[i], by_feature};
    }
    if (!layer.roles[i]) planned.projected_stride = size_t(rows.strides[i]);
  }
  const Schedule schedule = MakeSchedule(planned, request.threads);
  request.NeedWorkspace(ScratchBytes(planned, schedule));
  return [planned, schedule, roles = layer.roles](kernels::Operands operands, RunContext& context) {
    Sequence<float> s = planned;
    for (size_t i = 0; i < roles.size(); ++i) {
      if (roles[i]) (s.*roles[i]).data = static_cast<std::byte*>(operands[i]);
      if (!roles[i]) s.projected = static_cast<const float*>(operands[i]);
    }
    s.start_backwards = context.backwards;
    RunSequence(s, schedule, context.workspace, context.pool, context.pool_size);
  };
}

}  // namespace ort_recurrent::program
