// The kernel of a loop inside a program.
#include "program/run/kernel_makers.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::program {
namespace {

void* DataOf(const Calling::Part& part, kernels::Operands operands) {
  return static_cast<std::byte*>(operands[part.operand]) + size_t(part.offset) * SizeOf(part.type);
}

class PackedOutputs final : public Outputs {
 public:
  PackedOutputs(const Calling& call, kernels::Operands operands)
      : call_(call), operands_(operands) {}

  void* Allocate(size_t index, DataType, Dims dims) override {
    const Calling::Part& part = call_.outputs[index];
    if (!std::ranges::equal(dims, part.shape))
      Fail("result ", index, " of an inner loop changes its shape");
    return DataOf(part, operands_);
  }

 private:
  const Calling& call_;
  kernels::Operands operands_;
};

}  // namespace

Kernel MakeKernel(const Calling& call, KernelRequest&) {
  return [call](kernels::Operands operands, RunContext& context) {
    std::vector<Tensor> inputs;
    inputs.reserve(call.inputs.size());
    for (const Calling::Part& part : call.inputs)
      inputs.push_back({part.type, DataOf(part, operands), part.shape});
    PackedOutputs outputs(call, operands);
    call.callee->Run(inputs, outputs, context.pool);
  };
}

}  // namespace ort_recurrent::program
