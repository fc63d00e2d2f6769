// The kernel of linear attention, for one head of one sequence.
#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {

Kernel MakeKernel(const Attending& attending, KernelRequest& request) {
  using A = kernels::LinearAttention;
  const Task& task = request.task;
  const auto own = [&](A::Operand operand, const Sizes View::* sizes) {
    return request.real(SizeSpan(task.operands[operand].*sizes).subspan(task.loop_axes));
  };
  const Ints output = own(A::kOutput, &View::dims), state = own(A::kPast, &View::dims);
  A attention{size_t(output[0]), size_t(output[1]),  size_t(state[0]), size_t(state[1]), {},
              attending.decays,  attending.corrects, attending.scale};
  for (size_t i = 0; i < A::kOperandCount; ++i) {
    const Ints strides = own(A::Operand(i), &View::strides);
    const bool is_state = i == A::kPast || i == A::kPresent;
    attention.strides[i] = {is_state ? 0 : strides[0], strides[is_state ? 0 : 1]};
  }
  request.NeedWorkspace(attention.depth * A::kMostVectors * kernels::kMaxVectorBytes);
  return [attention, run = ArrayKernels().attend_linearly](kernels::Operands operands,
                                                           RunContext& context) {
    run(attention, operands, reinterpret_cast<float*>(context.workspace));
  };
}

}  // namespace ort_recurrent::program
