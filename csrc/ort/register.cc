// The library's one exported function.
#include <cstdio>
#include <deque>

#include "kernels/cpu.h"
#include "ort/custom_op.h"

namespace ort_recurrent::ort {
namespace {

constexpr char kRegisteredEntry[] = "ort_recurrent.registered";
constexpr char kReplaceStandardEntry[] = "ort_recurrent.replace_standard";

// ORT owns neither a domain nor its ops.
class Domain {
 public:
  Domain(const char* name, std::vector<Schema> schemas)
      : domain_(nullptr, api->ReleaseCustomOpDomain) {
    OrtCustomOpDomain* domain;
    Check(api->CreateCustomOpDomain(name, &domain));
    domain_.reset(domain);
    for (Schema& schema : schemas) {
      Check(api->CustomOpDomain_Add(domain, &ops_.emplace_back(std::move(schema))));
    }
  }

  void AddTo(OrtSessionOptions* options) const {
    Check(api->AddCustomOpDomain(options, domain_.get()));
  }

 private:
  std::deque<CustomOp> ops_;
  std::unique_ptr<OrtCustomOpDomain, decltype(api->ReleaseCustomOpDomain)> domain_;
};

std::optional<std::string> ConfigEntry(const OrtSessionOptions* options, const char* key) {
  return ReadText(
      [&](char* out, size_t* size) { return api->GetSessionConfigEntry(options, key, out, size); });
}

std::vector<Schema> OwnSchemas() {
  std::vector<Schema> schemas = SequenceAndCellSchemas();
  schemas.push_back(TensorIteratorSchema());
  return schemas;
}

void Register(OrtSessionOptions* options) {
  // A second registration would fail later, when a model loads.
  if (ConfigEntry(options, kRegisteredEntry)) return;
  kernels::ThisCpu();  // reports a wrong ORT_RECURRENT_TARGET now, not at the first node
  const std::string replace = ConfigEntry(options, kReplaceStandardEntry).value_or("1");
  if (replace != "0" && replace != "1") {
    Fail("config entry ", kReplaceStandardEntry, " must be 0 or 1, but is ", Quoted(replace));
  }
  static const Domain own("ort_recurrent", OwnSchemas()), standard("", StandardSchemas());
  own.AddTo(options);
  if (replace == "1") standard.AddTo(options);
  Check(api->AddSessionConfigEntry(options, kRegisteredEntry, replace == "1" ? "all" : "own"));
}

}  // namespace
}  // namespace ort_recurrent::ort

#if defined(_WIN32)
#define ORT_RECURRENT_EXPORT __declspec(dllexport)
#else
#define ORT_RECURRENT_EXPORT __attribute__((visibility("default")))
#endif

extern "C" ORT_RECURRENT_EXPORT OrtStatus* ORT_API_CALL
RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  namespace ort = ort_recurrent::ort;
  const OrtApi* const api = base->GetApi(ort::kApiVersion);
  if (!api) {
    char message[128];
    std::snprintf(message, sizeof message,
                  "ort_recurrent needs ONNX Runtime 1.25 or later, but this is %s",
                  base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message);
  }
  // Our ops are built once, for one runtime.
  static const OrtApi* const first = ort::api = api;
  if (api != first) {
    return api->CreateStatus(ORT_FAIL,
                             "ort_recurrent is in use by another copy of ONNX Runtime in this "
                             "process; give this one its own copy of the library");
  }
  return ort::Guarded("ort_recurrent", [&] { ort::Register(options); });
}
