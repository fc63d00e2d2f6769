/* The C API of ort-recurrent: streams and pools, which keep a model's state between steps.
 *
 * Link the op library. A function that returns an OrtStatus returns null on success; release any
 * other with OrtApi::ReleaseStatus. A call that fails leaves the state as it was. Only the
 * functions that release a stream or a pool may be given a null one.
 *
 * A session may serve many streams and pools, on many threads, and must outlive them. One stream or
 * pool is for one thread at a time. */
#ifndef ORT_RECURRENT_H_
#define ORT_RECURRENT_H_

#include <onnxruntime_c_api.h>

#if !defined(_WIN32)
#define ORT_RECURRENT_API __attribute__((visibility("default")))
#elif defined(ort_recurrent_EXPORTS)
#define ORT_RECURRENT_API __declspec(dllexport)
#else
#define ORT_RECURRENT_API __declspec(dllimport)
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct OrtRecurrentStream OrtRecurrentStream;
typedef struct OrtRecurrentPool OrtRecurrentPool;

/* A contiguous tensor of numbers or bools. Those that you give are read only during the call. Those
 * that you get belong to the stream or the pool, and may be given to its next call, but not used
 * after that. */
typedef struct OrtRecurrentTensor {
  const char* name;
  ONNXTensorElementDataType type;
  const int64_t* shape;
  size_t rank;
  const void* data;
} OrtRecurrentTensor;

/* An output that is the next value of an input. */
typedef struct OrtRecurrentStatePair {
  const char* output;
  const char* input;
} OrtRecurrentStatePair;

/* Zero all that you do not need. */
typedef struct OrtRecurrentStateOptions {
  /* If there are any, they take the place of the pairs that the model records. */
  const OrtRecurrentStatePair* pairs;
  size_t pair_count;
  /* The first values of some states, by input name. The others start as zeros, and a free axis of
   * theirs has the size of the inputs' axis of that name, or else 1. */
  const OrtRecurrentTensor* initial;
  size_t initial_count;
} OrtRecurrentStateOptions;

/* `api` must be of version 25 or later. `options` may be null. */
ORT_RECURRENT_API OrtStatus* OrtRecurrentCreateStream(const OrtApi* api, OrtSession* session,
                                                      const OrtRecurrentStateOptions* options,
                                                      OrtRecurrentStream** stream);
ORT_RECURRENT_API void OrtRecurrentReleaseStream(OrtRecurrentStream* stream);

/* Runs one frame or block, and gives the outputs that are not state, in the model's order. */
ORT_RECURRENT_API OrtStatus* OrtRecurrentStreamStep(OrtRecurrentStream* stream,
                                                    const OrtRecurrentTensor* inputs,
                                                    size_t input_count,
                                                    const OrtRecurrentTensor** outputs,
                                                    size_t* output_count);

/* Prepares for steps with inputs like these, by running them. The state does not change.
 *
 * For blocks that vary, give the largest, and in `time_axes` the axis of time of each input, or -1
 * if it has none. Otherwise `time_axes` may be null.
 *
 * If the model is one node of ours, this sets `*is_real_time` to 1. Such a step then stays on its
 * thread, allocates nothing and takes no lock, as do a reset and an undo. The pointer may be null.
 */
ORT_RECURRENT_API OrtStatus* OrtRecurrentStreamPrepare(OrtRecurrentStream* stream,
                                                       const OrtRecurrentTensor* inputs,
                                                       size_t input_count, const int* time_axes,
                                                       int* is_real_time);

/* Returns to the initial state. */
ORT_RECURRENT_API void OrtRecurrentStreamReset(OrtRecurrentStream* stream);
/* Takes back the last step. It fails if anything but reading the state has followed that step,
 * perhaps even a call that failed. */
ORT_RECURRENT_API OrtStatus* OrtRecurrentStreamUndo(OrtRecurrentStream* stream);

/* Gives the state, by input name. There is none before the first step, or after a reset. */
ORT_RECURRENT_API void OrtRecurrentStreamGetState(OrtRecurrentStream* stream,
                                                  const OrtRecurrentTensor** state, size_t* count);
/* Copies in all of a state. An empty one resets the stream. */
ORT_RECURRENT_API OrtStatus* OrtRecurrentStreamSetState(OrtRecurrentStream* stream,
                                                        const OrtRecurrentTensor* state,
                                                        size_t count);

/* A pool holds the states of many callers, each known by a number of your choice. They run in one
 * call if the model comes from `optimize --over streams`, and otherwise one at a time. */
ORT_RECURRENT_API OrtStatus* OrtRecurrentCreatePool(const OrtApi* api, OrtSession* session,
                                                    const OrtRecurrentStateOptions* options,
                                                    OrtRecurrentPool** pool);
ORT_RECURRENT_API void OrtRecurrentReleasePool(OrtRecurrentPool* pool);

/* Takes a step for each of these callers. A new one starts from the initial state. An input has a
 * first axis with a row for each, unless all share it. A model from `optimize --over streams`
 * decides which are shared. Every output has such an axis. */
ORT_RECURRENT_API OrtStatus* OrtRecurrentPoolStep(OrtRecurrentPool* pool, const uint64_t* callers,
                                                  size_t caller_count,
                                                  const OrtRecurrentTensor* inputs,
                                                  size_t input_count,
                                                  const OrtRecurrentTensor** outputs,
                                                  size_t* output_count);

/* Forgets a caller, and frees its state. */
ORT_RECURRENT_API void OrtRecurrentPoolRemove(OrtRecurrentPool* pool, uint64_t caller);
/* These are as for a stream. A caller that is not known has no state. */
ORT_RECURRENT_API void OrtRecurrentPoolGetState(OrtRecurrentPool* pool, uint64_t caller,
                                                const OrtRecurrentTensor** state, size_t* count);
ORT_RECURRENT_API OrtStatus* OrtRecurrentPoolSetState(OrtRecurrentPool* pool, uint64_t caller,
                                                      const OrtRecurrentTensor* state,
                                                      size_t count);

#ifdef __cplusplus
}
#endif

#endif /* ORT_RECURRENT_H_ */
