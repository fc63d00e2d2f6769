// What `ort-recurrent cache add` calls, so that only the resolver knows the keys of native hosts.
#include "hosts/files.h"
#include "hosts/probes.h"
#include "hosts/provider.h"
#include "hosts/register.h"
#include "hosts/resolver.h"
#include "hosts/versions.h"
#include "ort/register.h"

namespace ort_recurrent::hosts {
namespace {

using ort::api;
using ort::Check;

Outcome AddModel(const char* path, const OrtSessionOptions* options) {
  const std::optional<std::string> content = ContentOfFile(path);
  if (!content) Fail("it is not a file that can be read");
  return OutcomeOf([&] {
    return Resolve({path, false, [&] { return Message::Over(*content); }}, Settings(options))
        .is_cached;
  });
}

// Only a session shows the graph that a provider gets.
Outcome AddGraph(const char* path, OrtSessionOptions* options) {
  const ort::Owned<OrtEnv> environment(
      ort::Get<OrtEnv*>(api->CreateEnv, ORT_LOGGING_LEVEL_FATAL, "ort_recurrent"), api->ReleaseEnv);
  AppendProvider(options);
  UseNoThreads(options);
  api->ReleaseSession(ort::Get<OrtSession*>(api->CreateSession, environment.get(), path, options));
  return last_outcome;
}

}  // namespace
}  // namespace ort_recurrent::hosts

// Adds a model for `run` or, with `as_graph`, for the provider in this release of ORT. Returns what
// became of it, in text that lasts until the thread's next call, and says if that is a fault.
extern "C" ORT_RECURRENT_EXPORT const char* OrtRecurrentAddToCache(const OrtApiBase* base,
                                                                   const char* path, bool as_graph,
                                                                   const char* python,
                                                                   const char* weights,
                                                                   bool* is_fault) {
  using namespace ort_recurrent;
  using namespace ort_recurrent::hosts;
  try {
    if (!IsAtLeast(base, ort::kApiVersion))
      Fail("ONNX Runtime ", base->GetVersionString(), " is too old");
    api = base->GetApi(ort::kApiVersion);
    const ort::Owned<OrtSessionOptions> options = CopyOf(nullptr);
    Check(api->AddSessionConfigEntry(options.get(), kAddsEntry, "1"));
    Check(api->AddSessionConfigEntry(options.get(), kPythonEntry, python));
    Check(api->AddSessionConfigEntry(options.get(), kWeightsEntry, weights));
    Check(ort::RegisterOwnOps(options.get(), api, nullptr));
    last_outcome = as_graph ? AddGraph(path, options.get()) : AddModel(path, options.get());
  } catch (const std::exception& fault) {
    last_outcome = {Join("left as it is: ", fault.what()), true};
  }
  *is_fault = last_outcome.is_warning;
  return last_outcome.summary.c_str();
}
