#include "ort/register.h"

#include <cstdio>
#include <deque>
#include <map>

#if !defined(_WIN32)
#include <dlfcn.h>
#endif

#include "base/machine.h"
#include "base/mutex.h"
#include "kernels/cpu.h"
#include "ort/custom_op.h"

namespace ort_recurrent::ort {
namespace {

constexpr char kRegisteredEntry[] = "ort_recurrent.registered";
constexpr char kReplaceStandardEntry[] = "ort_recurrent.replace_standard";
// Names between spaces, on options that serve one model. ORT builds the schema of every registered
// op anew for each session, which for all of ours takes 1.5 ms and 350 KiB.
constexpr char kOnlyOpsEntry[] = "ort_recurrent.only_ops";

// ORT owns neither a domain nor its ops. Releasing one calls ORT, so see Runtime.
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

std::vector<Schema> OwnSchemas() {
  std::vector<Schema> schemas = SequenceAndCellSchemas();
  for (const Schema& schema : IteratorSchemas()) schemas.push_back(schema);
  return schemas;
}

// Names the file that is mapped at an address, and its place. Unloading the file changes this.
std::string ModuleAt([[maybe_unused]] const void* address) {
#if !defined(_WIN32)  // Windows unloads this library with the last options that use it
  Dl_info info;
  if (dladdr(address, &info) && info.dli_fname) {
    return std::to_string(reinterpret_cast<uintptr_t>(info.dli_fbase)) + info.dli_fname;
  }
#endif
  return {};
}

// Our ops, as built for one load of ORT. It is never destroyed: a host may unload ORT at any time
// before it exits, and nothing tells us.
struct Runtime {
  const OrtApi* const table = api;
  const std::string module = ModuleAt(table);
  std::map<std::string, Domain> domains;  // by their names and those of their ops
  Runtime* const previous;

  explicit Runtime(Runtime* earlier) : previous(earlier) {}

  void Add(OrtSessionOptions* options, const char* domain, const std::vector<Schema>& schemas) {
    if (schemas.empty()) return;
    std::string key = domain;
    for (const Schema& schema : schemas) key += Join(" ", schema.name);
    domains.try_emplace(key, domain, schemas).first->second.AddTo(options);
  }
};

ForkSafeMutex registering;
Runtime* newest = nullptr;

Runtime& CallersRuntime() {
  // These report a wrong environment variable now, and not at the first node.
  kernels::ThisCpu();
  ThisMachine();
  for (Runtime* runtime = newest; runtime; runtime = runtime->previous) {
    if (runtime->table == api && runtime->module == ModuleAt(api)) return *runtime;
  }
  return *(newest = new Runtime(newest));
}

std::vector<Schema> Among(const std::string& names, std::vector<Schema> schemas) {
  std::erase_if(schemas, [&](const Schema& schema) {
    return Join(" ", names, " ").find(Join(" ", schema.name, " ")) == std::string::npos;
  });
  return schemas;
}

// A second registration would fail later, when a model loads.
bool IsRegistered(const OrtSessionOptions* options) {
  return !ConfigEntry(options, kRegisteredEntry).value_or("").empty();
}

void Register(OrtSessionOptions* options) {
  const std::lock_guard lock(registering);
  Runtime& runtime = CallersRuntime();
  if (const std::optional<std::string> names = ConfigEntry(options, kOnlyOpsEntry)) {
    runtime.Add(options, "ort_recurrent", Among(*names, OwnSchemas()));
    runtime.Add(options, "", Among(*names, StandardSchemas()));
    return;
  }
  if (IsRegistered(options)) return;
  const std::string replace = ConfigEntry(options, kReplaceStandardEntry).value_or("1");
  if (replace != "0" && replace != "1") {
    Fail("config entry ", kReplaceStandardEntry, " must be 0 or 1, but is ", Quoted(replace));
  }
  runtime.Add(options, "ort_recurrent", OwnSchemas());
  if (replace == "1") runtime.Add(options, "", StandardSchemas());
  Check(api->AddSessionConfigEntry(options, kRegisteredEntry, replace == "1" ? "all" : "own"));
}

}  // namespace

OrtStatus* RegisterOwnOps(OrtSessionOptions* options, const OrtApi* table,
                          const char* only) noexcept {
  api = table;
  return Guarded("ort_recurrent", [&] {
    if (IsRegistered(options)) return;
    const std::lock_guard lock(registering);
    CallersRuntime().Add(options, "ort_recurrent", only ? Among(only, OwnSchemas()) : OwnSchemas());
    if (!only) Check(api->AddSessionConfigEntry(options, kRegisteredEntry, "own"));
  });
}

}  // namespace ort_recurrent::ort

extern "C" ORT_RECURRENT_EXPORT OrtStatus* ORT_API_CALL
RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  namespace ort = ort_recurrent::ort;
  const OrtApi* const table = base->GetApi(ort::kApiVersion);
  if (!table) {
    char message[128];
    std::snprintf(message, sizeof message,
                  "ort_recurrent needs ONNX Runtime 1.25 or later, but this is %s",
                  base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message);
  }
  ort::api = table;
  return ort::Guarded("ort_recurrent", [&] { ort::Register(options); });
}
