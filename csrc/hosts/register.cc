// What ORT calls when a host registers the rewrite library: it appends our provider to the options.
#include "hosts/register.h"

#include <mutex>

#include "hosts/probes.h"
#include "hosts/provider.h"
#include "hosts/versions.h"
#include "ort/register.h"

namespace ort_recurrent::hosts {
namespace {

using ort::api;
using ort::Check;
using ort::Get;

// ORT has one environment, which this returns if it exists. The reference is never given back:
// options that hold a provider would crash in a later environment.
OrtEnv* TheEnvironment() {
  return Get<OrtEnv*>(api->CreateEnv, ORT_LOGGING_LEVEL_WARNING, "ort_recurrent");
}

bool HasEnvironment() {
  OrtKeyValuePairs* entries = nullptr;
  if (!ort::Succeeded(api->GetEpApi()->GetEnvConfigEntries(&entries))) return false;
  api->ReleaseKeyValuePairs(entries);
  return true;
}

class Factory : public OrtEpFactory {
 public:
  explicit Factory(const OrtApiBase* base) : OrtEpFactory{}, base_(base) {
    ort_version_supported = ort::kApiVersion;
    GetName = [](const OrtEpFactory*) noexcept -> const char* { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "ort-recurrent"; };
    GetVendorId = [](const OrtEpFactory*) noexcept -> uint32_t { return 0; };
    GetVersion = [](const OrtEpFactory*) noexcept { return "1.0.0"; };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
      *transfer = nullptr;
      return nullptr;
    };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                             size_t count, OrtEpDevice** devices, size_t room,
                             size_t* found) noexcept -> OrtStatus* {
      Enter(self);
      *found = 0;
      for (size_t i = 0; i < count && room > 0; ++i) {
        if (api->HardwareDevice_Type(hardware[i]) != OrtHardwareDeviceType_CPU) continue;
        *found = 1;
        return api->GetEpApi()->CreateEpDevice(self, hardware[i], nullptr, nullptr, devices);
      }
      return nullptr;
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*,
                  const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* options,
                  const OrtLogger* logger, OrtEp** provider) noexcept {
      const OrtApiBase* const own_base = Enter(self);
      return ort::Guarded("ort_recurrent", [&] {
        *provider = new Provider({TheEnvironment(), options, IsAtLeast(own_base, 27)}, logger);
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
      delete static_cast<Provider*>(provider);
    };
  }

 private:
  static const OrtApiBase* Enter(OrtEpFactory* self) {
    const OrtApiBase* const base = static_cast<Factory*>(self)->base_;
    api = base->GetApi(ort::kApiVersion);
    return base;
  }

  const OrtApiBase* const base_;
};

const OrtEpDevice* OurDevice(const OrtEnv* environment) {
  const OrtEpDevice* const* devices;
  size_t count;
  Check(api->GetEpDevices(environment, &devices, &count));
  for (size_t i = 0; i < count; ++i) {
    if (api->EpDevice_EpName(devices[i]) == std::string_view(kProviderName)) return devices[i];
  }
  return nullptr;
}

}  // namespace

void AppendProvider(OrtSessionOptions* options) {
  if (ort::ConfigEntry(options, kHasProviderEntry)) return;
  // One that we made would lack the host's settings, such as its threads.
  if (!HasEnvironment())
    Fail("the program must create its environment before it registers the library");
  OrtEnv* const environment = TheEnvironment();
  static std::mutex registering;
  const std::lock_guard lock(registering);
  if (!OurDevice(environment))
    Check(api->RegisterExecutionProviderLibrary(environment, kProviderName, OwnLibrary().c_str()));
  const OrtEpDevice* const device = OurDevice(environment);
  if (!device) Fail("ORT has found no CPU to give to a provider");
  Check(api->SessionOptionsAppendExecutionProvider_V2(options, environment, &device, 1, nullptr,
                                                      nullptr, 0));
  Check(api->AddSessionConfigEntry(options, kHasProviderEntry, "1"));
}

}  // namespace ort_recurrent::hosts

namespace hosts = ort_recurrent::hosts;
namespace ort = ort_recurrent::ort;

extern "C" ORT_RECURRENT_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                             const OrtApiBase* base) {
  if (!hosts::IsAtLeast(base, ort::kApiVersion)) {
    hosts::Say(hosts::TooOld(base));
    return nullptr;
  }
  ort::api = base->GetApi(ort::kApiVersion);
  // For a model that was rewritten offline.
  if (OrtStatus* const status = ort::RegisterOwnOps(options, ort::api, nullptr)) return status;
  return ort::Guarded("ort_recurrent", [&] {
    try {
      hosts::AppendProvider(options);
    } catch (const std::exception& error) {
      hosts::Say(ort_recurrent::Join("models are left as they are: ", error.what()));
    }
  });
}

extern "C" ORT_RECURRENT_EXPORT OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base,
                                                             const OrtLogger*,
                                                             OrtEpFactory** factories, size_t room,
                                                             size_t* count) {
  *count = 0;
  if (room == 0 || !hosts::IsAtLeast(base, ort::kApiVersion)) return nullptr;
  ort::api = base->GetApi(ort::kApiVersion);
  return ort::Guarded("ort_recurrent", [&] {
    factories[0] = new hosts::Factory(base);
    *count = 1;
  });
}

extern "C" ORT_RECURRENT_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<hosts::Factory*>(factory);
  return nullptr;
}
