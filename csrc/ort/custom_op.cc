#include "ort/custom_op.h"

namespace ort_recurrent::ort {

CustomOp::CustomOp(Schema schema) : OrtCustomOp{}, schema_(std::move(schema)) {
  using Self = const OrtCustomOp*;
  version = kApiVersion;
  GetName = [](Self op) { return Of(op).name; };
  GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
  GetStartVersion = [](Self op) { return Of(op).first_version; };
  GetEndVersion = [](Self op) { return Of(op).last_version; };
  GetInputTypeCount = [](Self op) { return Of(op).inputs.size(); };
  GetOutputTypeCount = [](Self op) { return Of(op).outputs.size(); };
  GetInputType = [](Self op, size_t i) { return Of(op).inputs[i].type; };
  GetOutputType = [](Self op, size_t i) { return Of(op).outputs[i].type; };
  GetInputCharacteristic = [](Self op, size_t i) { return Of(op).inputs[i].presence; };
  GetOutputCharacteristic = [](Self op, size_t i) { return Of(op).outputs[i].presence; };
  GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
  GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
  GetVariadicInputHomogeneity = [](Self) { return 0; };
  GetVariadicOutputHomogeneity = [](Self op) -> int {
    return Of(op).outputs.back().type != ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  };

  CreateKernelV2 = [](Self op, const OrtApi*, const OrtKernelInfo* info, void** out) {
    Enter(op);
    const NodeInfo node(info);
    std::string subject;
    Succeeded(Guarded({}, [&] { subject = node.Subject(Of(op).name); }));
    return Guarded(subject, [&] {
      std::unique_ptr<Kernel> kernel = Of(op).make_kernel(Of(op).name, node);
      kernel->table = api;
      kernel->subject = subject;
      kernel->output_count = node.output_count();
      *out = kernel.release();
    });
  };
  KernelComputeV2 = [](void* self, OrtKernelContext* context) {
    const Kernel& kernel = *static_cast<const Kernel*>(self);
    api = kernel.table;
    Call call(context, kernel.output_count);
    return Guarded(kernel.subject, [&] { kernel.Compute(call); });
  };
  KernelDestroy = [](void* self) { delete static_cast<Kernel*>(self); };
  if (!schema_.infer_shapes) return;
  InferOutputShapeFn = [](Self op, OrtShapeInferContext* context) -> OrtStatus* {
    Enter(op);
    // ORT would ignore the status, and leak it. The kernel reports the same faults.
    Succeeded(Guarded({}, [&] { Of(op).infer_shapes(Of(op).name, context); }));
    return nullptr;
  };
}

// ORT takes an op's schema from its first entry, which no opset selects, so ONNX's own stays in
// force and only the kernel changes. Neither entry may declare inputs or outputs.
void AddReplacement(std::vector<Schema>& schemas, const char* name, KernelMaker make_kernel,
                    int first_version, int last_version) {
  schemas.push_back({name, make_kernel, {}, {}, nullptr, 999, 999});
  schemas.push_back({name, make_kernel, {}, {}, nullptr, first_version, last_version});
}

std::vector<Schema> StandardSchemas() {
  std::vector<Schema> schemas;
  AddRecurrentSchemas(schemas);
  AddStatefulSchemas(schemas);
  return schemas;
}

}  // namespace ort_recurrent::ort
