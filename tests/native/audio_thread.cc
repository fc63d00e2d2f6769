// Steps a prepared stream on a new thread, with blocks of random lengths, and prints as JSON how
// often those steps allocated and locked. It counts by standing in for glibc's functions.
//
// Usage: audio_thread LIBRARY MODEL INPUTS [AXIS ...]
// The inputs are the largest block, and each has an axis of time or -1. With no axes, nothing is
// prepared.
#include <dlfcn.h>
#include <ort_recurrent.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <thread>

#include "tensor_files.h"

namespace {

thread_local size_t allocations = 0, locks = 0;
const OrtApi* api;

void Check(OrtStatus* status) {
  if (!status) return;
  std::fprintf(stderr, "%s\n", api->GetErrorMessage(status));
  std::exit(1);
}

}  // namespace

extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);

void* malloc(size_t bytes) noexcept { return ++allocations, __libc_malloc(bytes); }
void* calloc(size_t count, size_t bytes) noexcept {
  return ++allocations, __libc_calloc(count, bytes);
}
void* realloc(void* old, size_t bytes) noexcept {
  return ++allocations, __libc_realloc(old, bytes);
}
void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  return ++allocations, __libc_memalign(alignment, bytes);
}
int posix_memalign(void** block, size_t alignment, size_t bytes) noexcept {
  return !(*block = aligned_alloc(alignment, bytes));
}
void free(void* block) noexcept { allocations += block != nullptr, __libc_free(block); }

void* mmap(void* address, size_t bytes, int rights, int flags, int file, off_t offset) noexcept {
  ++allocations;
  return reinterpret_cast<void*>(syscall(SYS_mmap, address, bytes, rights, flags, file, offset));
}

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  static int (*real)(pthread_mutex_t*) = nullptr;
  if (!real) real = reinterpret_cast<decltype(real)>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  ++locks;
  return real(mutex);
}
}

int main(int count, char** arguments) {
  api = OrtGetApiBase()->GetApi(25);
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtRecurrentStream* stream;
  Check(api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &environment));
  Check(api->CreateSessionOptions(&options));
  Check(api->RegisterCustomOpsLibrary_V2(options, arguments[1]));
  Check(api->CreateSession(environment, arguments[2], options, &session));
  Check(OrtRecurrentCreateStream(api, session, nullptr, &stream));

  const std::vector<NamedTensor> largest = ReadTensors(arguments[3]);
  std::vector<NamedTensor> block = largest;
  std::vector<OrtRecurrentTensor> inputs;
  for (const NamedTensor& each : block)
    inputs.push_back(
        {each.name.c_str(), each.type, each.shape.data(), each.shape.size(), each.data.data()});
  std::vector<int> axes;
  for (int i = 4; i < count; ++i) axes.push_back(std::stoi(arguments[i]));
  int is_real_time = 0;
  if (!axes.empty())
    Check(OrtRecurrentStreamPrepare(stream, inputs.data(), inputs.size(), axes.data(),
                                    &is_real_time));

  std::thread([&] {
    std::minstd_rand random(1);
    allocations = locks = 0;
    for (int step = 0; step < 3000; ++step) {
      const int64_t draw = int64_t(random());
      for (size_t i = 0; i < axes.size(); ++i) {
        if (axes[i] >= 0)
          block[i].shape[size_t(axes[i])] = 1 + draw % largest[i].shape[size_t(axes[i])];
      }
      Check(OrtRecurrentStreamStep(stream, inputs.data(), inputs.size(), nullptr, nullptr));
      if (step % 7 == 0) Check(OrtRecurrentStreamUndo(stream));
      if (step % 100 == 99) OrtRecurrentStreamReset(stream);
    }
    const size_t counts[] = {allocations, locks};
    std::printf("{\"is_real_time\": %d, \"allocations\": %zu, \"locks\": %zu}\n", is_real_time,
                counts[0], counts[1]);
  }).join();
  OrtRecurrentReleaseStream(stream);
  api->ReleaseSession(session);
}
