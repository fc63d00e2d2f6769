// Another maker's provider, as a GPU's would be. It takes every Relu, and gives sevens for it, so
// that a test can see whether it ran.
#include <onnxruntime_c_api.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

const OrtApi* api;
OrtEpFactory factory;
OrtNodeComputeInfo sevens;

void Check(OrtStatus* status) {
  if (status) std::abort();
}

OrtStatus* TakeRelus(OrtEp*, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
  size_t count;
  Check(api->Graph_GetNumNodes(graph, &count));
  std::vector<const OrtNode*> nodes(count);
  Check(api->Graph_GetNodes(graph, nodes.data(), count));
  for (const OrtNode* node : nodes) {
    const char *op, *taker;
    Check(api->Node_GetOperatorType(node, &op));
    Check(api->Node_GetEpName(node, &taker));
    if (std::strcmp(op, "Relu") == 0 && (!taker || !*taker))
      Check(api->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, &node, 1, nullptr));
  }
  return nullptr;
}

OrtStatus* GiveSevens(OrtNodeComputeInfo*, void*, OrtKernelContext* context) {
  const OrtValue* input;
  OrtValue* output;
  ONNXTensorElementDataType type;
  const int64_t* shape;
  size_t rank, bytes;
  void* data;
  Check(api->KernelContext_GetInput(context, 0, &input));
  Check(api->GetTensorElementTypeAndShapeDataReference(input, &type, &shape, &rank));
  Check(api->KernelContext_GetOutput(context, 0, shape, rank, &output));
  Check(api->GetTensorSizeInBytes(output, &bytes));
  Check(api->GetTensorMutableData(output, &data));
  std::fill_n(static_cast<float*>(data), bytes / sizeof(float), 7.0f);
  return nullptr;
}

OrtStatus* CreateEp(OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*,
                    size_t, const OrtSessionOptions*, const OrtLogger*, OrtEp** created) noexcept {
  OrtEp& provider = *(*created = new OrtEp{});
  provider.ort_version_supported = 25;
  provider.GetName = [](const OrtEp*) noexcept { return "Plugin"; };
  provider.GetCapability = TakeRelus;
  provider.Compile = [](OrtEp*, const OrtGraph**, const OrtNode**, size_t count,
                        OrtNodeComputeInfo** computes, OrtNode**) noexcept -> OrtStatus* {
    std::fill_n(computes, count, &sevens);
    return nullptr;
  };
  provider.ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) noexcept {};
  return nullptr;
}

}  // namespace

extern "C" OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*,
                                        OrtEpFactory** factories, size_t, size_t* count) {
  api = base->GetApi(25);
  sevens = {
      25, [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void**) -> OrtStatus* { return nullptr; },
      GiveSevens, [](OrtNodeComputeInfo*, void*) {}};
  factory.ort_version_supported = 25;
  factory.GetName = factory.GetVendor = [](const OrtEpFactory*) noexcept { return "Plugin"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept -> uint32_t { return 0; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return "1.0.0"; };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  factory.CreateDataTransfer = [](OrtEpFactory*,
                                  OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.GetSupportedDevices = [](OrtEpFactory*, const OrtHardwareDevice* const* hardware, size_t,
                                   OrtEpDevice** devices, size_t, size_t* found) noexcept {
    *found = 1;
    return api->GetEpApi()->CreateEpDevice(&factory, hardware[0], nullptr, nullptr, devices);
  };
  factory.CreateEp = CreateEp;
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete provider; };
  factories[0] = &factory;
  *count = 1;
  return nullptr;
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory*) { return nullptr; }
