/* Streams Silero VAD from C. It reads 16 kHz mono float32 samples from standard input, and prints
 * the probability of speech in each 32 ms.
 *
 * Usage: voice_detection REWRITE_LIBRARY silero_vad.onnx < samples */
#include <ort_recurrent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The model sees each frame with the end of the one before. */
enum { kContext = 64, kFrame = 512 };

static const OrtApi* ort;

static void Check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static double Microseconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

int main(int count, char** arguments) {
  if (count != 3)
    return fputs("usage: voice_detection REWRITE_LIBRARY MODEL < samples\n", stderr), 2;
  ort = OrtGetApiBase()->GetApi(25);
  if (!ort) return 1;
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  Check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "voice_detection", &environment));
  Check(ort->CreateSessionOptions(&options));
  Check(ort->SetIntraOpNumThreads(options, 1));
  Check(ort->RegisterCustomOpsLibrary_V2(options, arguments[1])); /* the one line */
  Check(ort->CreateSession(environment, arguments[2], options, &session));

  /* The inputs that a step leaves out are the state. */
  static float samples[kContext + kFrame];
  const int64_t shape[] = {1, kContext + kFrame}, rate = 16000;
  const OrtRecurrentTensor inputs[] = {
      {"input", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, shape, 2, samples},
      {"sr", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, NULL, 0, &rate},
  };
  OrtRecurrentStream* stream;
  Check(OrtRecurrentCreateStream(ort, session, NULL, &stream));
  Check(OrtRecurrentStreamPrepare(stream, inputs, 2, NULL, NULL));

  double spent = 0;
  int frames = 0;
  for (; fread(samples + kContext, sizeof(float), kFrame, stdin) == kFrame; ++frames) {
    const OrtRecurrentTensor* outputs;
    const double start = Microseconds();
    Check(OrtRecurrentStreamStep(stream, inputs, 2, &outputs, NULL));
    spent += Microseconds() - start;
    printf("%.6f\n", *(const float*)outputs[0].data);
    memcpy(samples, samples + kFrame, kContext * sizeof(float));
  }
  if (frames) fprintf(stderr, "%.2f microseconds a frame\n", spent / frames);

  OrtRecurrentReleaseStream(stream);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(environment);
  return 0;
}
