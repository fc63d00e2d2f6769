// Marks what a shared library of ours gives to others. Everything else in it is hidden.
#pragma once

#if !defined(_WIN32)
#define ORT_RECURRENT_EXPORT __attribute__((visibility("default")))
#elif defined(ort_recurrent_EXPORTS)
#define ORT_RECURRENT_EXPORT __declspec(dllexport)
#else
#define ORT_RECURRENT_EXPORT
#endif
