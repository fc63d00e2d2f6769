// The functions of ort_recurrent.h, which turn exceptions into statuses.
#include <ort_recurrent.h>

#include "streams/pool.h"
#include "streams/stream.h"

namespace ort = ort_recurrent::ort;
namespace streams = ort_recurrent::streams;
using streams::ListOf;

struct OrtRecurrentStream {
  const OrtApi* api;
  streams::Stream stream;
};

struct OrtRecurrentPool {
  const OrtApi* api;
  streams::Pool pool;
};

namespace {

// It touches nothing of its thread's own unless it fails, since a first touch may allocate.
template <class Body>
OrtStatus* Guarded(const OrtApi* api, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    ort::api = api;
    return ort::Guarded("ort_recurrent", [] { throw; });
  }
}

template <class Handle>
OrtStatus* Create(const OrtApi* api, OrtSession* session, const OrtRecurrentStateOptions* options,
                  Handle** handle) {
  return Guarded(api, [&] {
    ort::api = api;
    if (!handle) ort_recurrent::Fail("the place for the result is null");
    *handle = nullptr;
    if (!session) ort_recurrent::Fail("the session is null");
    *handle = new Handle{api, {api, session, options ? *options : OrtRecurrentStateOptions{}}};
  });
}

void Give(streams::Named tensors, const OrtRecurrentTensor** first, size_t* count) {
  if (first) *first = tensors.data();
  if (count) *count = tensors.size();
}

}  // namespace

OrtStatus* OrtRecurrentCreateStream(const OrtApi* api, OrtSession* session,
                                    const OrtRecurrentStateOptions* options,
                                    OrtRecurrentStream** stream) {
  return Create(api, session, options, stream);
}

void OrtRecurrentReleaseStream(OrtRecurrentStream* stream) { delete stream; }

OrtStatus* OrtRecurrentStreamStep(OrtRecurrentStream* self, const OrtRecurrentTensor* inputs,
                                  size_t input_count, const OrtRecurrentTensor** outputs,
                                  size_t* output_count) {
  return Guarded(self->api, [&] {
    Give(self->stream.Step(ListOf(inputs, input_count)), outputs, output_count);
  });
}

OrtStatus* OrtRecurrentStreamPrepare(OrtRecurrentStream* self, const OrtRecurrentTensor* inputs,
                                     size_t input_count, const int* time_axes, int* is_real_time) {
  return Guarded(self->api, [&] {
    const bool answer = self->stream.Prepare(ListOf(inputs, input_count), time_axes);
    if (is_real_time) *is_real_time = answer;
  });
}

void OrtRecurrentStreamReset(OrtRecurrentStream* self) { self->stream.caller.Reset(); }

OrtStatus* OrtRecurrentStreamUndo(OrtRecurrentStream* self) {
  return Guarded(self->api, [&] { self->stream.caller.Undo(); });
}

void OrtRecurrentStreamGetState(OrtRecurrentStream* self, const OrtRecurrentTensor** state,
                                size_t* count) {
  Give(self->stream.model.StateOf(self->stream.caller), state, count);
}

OrtStatus* OrtRecurrentStreamSetState(OrtRecurrentStream* self, const OrtRecurrentTensor* state,
                                      size_t count) {
  return Guarded(self->api,
                 [&] { self->stream.model.SetState(self->stream.caller, ListOf(state, count)); });
}

OrtStatus* OrtRecurrentCreatePool(const OrtApi* api, OrtSession* session,
                                  const OrtRecurrentStateOptions* options,
                                  OrtRecurrentPool** pool) {
  return Create(api, session, options, pool);
}

void OrtRecurrentReleasePool(OrtRecurrentPool* pool) { delete pool; }

OrtStatus* OrtRecurrentPoolStep(OrtRecurrentPool* self, const uint64_t* callers,
                                size_t caller_count, const OrtRecurrentTensor* inputs,
                                size_t input_count, const OrtRecurrentTensor** outputs,
                                size_t* output_count) {
  return Guarded(self->api, [&] {
    Give(self->pool.Step(ListOf(callers, caller_count), ListOf(inputs, input_count)), outputs,
         output_count);
  });
}

void OrtRecurrentPoolRemove(OrtRecurrentPool* self, uint64_t caller) { self->pool.Remove(caller); }

void OrtRecurrentPoolGetState(OrtRecurrentPool* self, uint64_t caller,
                              const OrtRecurrentTensor** state, size_t* count) {
  Give(self->pool.StateOf(caller), state, count);
}

OrtStatus* OrtRecurrentPoolSetState(OrtRecurrentPool* self, uint64_t caller,
                                    const OrtRecurrentTensor* state, size_t count) {
  return Guarded(self->api, [&] { self->pool.SetState(caller, ListOf(state, count)); });
}
