// A host that loads ONNX Runtime, uses the op library and unloads the runtime, several times over.
// It must also exit cleanly, with no runtime left for the library's destructors to call.
//
// Usage: unloading_host RUNTIME LIBRARY MODEL
// The model must need the library's own ops.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

namespace {

void Require(bool holds, const char* problem) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", problem);
  std::exit(1);
}

void OpenModel(const OrtApi* api, const char* library, const char* model) {
  const auto check = [&](OrtStatus* status) {
    if (status) Require(false, api->GetErrorMessage(status));
  };
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &environment));
  check(api->CreateSessionOptions(&options));
  check(api->RegisterCustomOpsLibrary_V2(options, library));
  check(api->CreateSession(environment, model, options, &session));
  api->ReleaseSession(session);
  api->ReleaseSessionOptions(options);
  api->ReleaseEnv(environment);
}

}  // namespace

int main(int count, char** arguments) {
  Require(count == 4, "usage: unloading_host RUNTIME LIBRARY MODEL");
  for (const bool moves : {false, true, true}) {
    void* runtime = dlopen(arguments[1], RTLD_NOW);
    Require(runtime, "the runtime cannot be loaded");
    const auto get_base =
        reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(runtime, "OrtGetApiBase"));
    Dl_info place;
    Require(dladdr(reinterpret_cast<void*>(get_base), &place), "the runtime has no OrtGetApiBase");
    OpenModel(get_base()->GetApi(25), arguments[2], arguments[3]);
    dlclose(runtime);
    Require(!dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD), "the runtime was not unloaded");
    // With its old place taken, the runtime comes back at another address.
    if (moves) mmap(place.dli_fbase, 1 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  std::puts("the runtime was loaded and unloaded three times");
}
