// The kernel of a loop inside a program.
#include "program/run/kernel_makers.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::program {
namespace {

struct RealPart {
  void* DataIn(kernels::Operands operands) const {
    return static_cast<std::byte*>(operands[operand]) + offset * SizeOf(type);
  }

  size_t operand, offset;
  DataType type;
  Ints shape;
};

std::vector<RealPart> RealParts(const std::vector<Calling::Part>& parts, const RealSizes& real) {
  std::vector<RealPart> bound;
  for (const Calling::Part& part : parts)
    bound.push_back({part.operand, size_t(real(part.offset)), part.type, real(part.shape)});
  return bound;
}

class PackedOutputs final : public Outputs {
 public:
  PackedOutputs(const std::vector<RealPart>& parts, kernels::Operands operands)
      : parts_(parts), operands_(operands) {}

  void* Allocate(size_t index, DataType, Dims dims) override {
    if (!std::ranges::equal(dims, parts_[index].shape))
      Fail("result ", index, " of an inner loop changes its shape");
    return parts_[index].DataIn(operands_);
  }

 private:
  const std::vector<RealPart>& parts_;
  kernels::Operands operands_;
};

}  // namespace

Kernel MakeKernel(const Calling& call, KernelRequest& request) {
  return [callee = call.callee, arguments = RealParts(call.inputs, request.real),
          results = RealParts(call.outputs, request.real)](kernels::Operands operands,
                                                           RunContext& context) {
    std::pmr::vector<Tensor> inputs(MemoryOf(context.reserve));
    inputs.reserve(arguments.size());
    for (const RealPart& part : arguments)
      inputs.push_back({part.type, part.DataIn(operands), part.shape});
    PackedOutputs outputs(results, operands);
    callee->Run(inputs, outputs, context.pool, context.reserve);
  };
}

}  // namespace ort_recurrent::program
