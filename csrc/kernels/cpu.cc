#include "kernels/cpu.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <stdexcept>

#if defined(__x86_64__)
// Xbyak's detection alone. The compilers' own finds nothing on CPUs of vendors that it does not
// know.
#define XBYAK_ONLY_CLASS_CPU
#define XBYAK_CPU_CACHE 0
#include <xbyak/xbyak_util.h>
#endif

#if defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ort_recurrent::kernels {

extern const Target kTable_sse2, kTable_avx2, kTable_avxvnni, kTable_avx512bw, kTable_avx512;
extern const Target kTable_neon, kTable_neondot;

namespace {

struct Candidate {
  const char* name;
  const Target* target;
  bool supported;
};

// Slowest first.
std::vector<Candidate> Candidates() {
#if defined(__x86_64__)
  // Each asks for all that cmake/kernels.cmake lets the compiler use.
  using X86 = Xbyak::util::Cpu;
  const X86 cpu;
  // One at a time: in older releases of Xbyak, has(a | b) means either.
  const auto has_all = [&](auto... features) { return (cpu.has(features) && ...); };
  const bool avx2 = has_all(X86::tAVX2, X86::tFMA, X86::tF16C, X86::tBMI1, X86::tBMI2);
  const bool avx512 = avx2 && has_all(X86::tAVX512F, X86::tAVX512VL, X86::tAVX512DQ, X86::tAVX512BW,
                                      X86::tAVX512CD);
  return {{"sse2", &kTable_sse2, true},
          {"avx2", &kTable_avx2, avx2},
#if defined(ORT_RECURRENT_HAS_AVXVNNI)
          {"avxvnni", &kTable_avxvnni, avx2 && cpu.has(X86::tAVX_VNNI)},
#endif
          {"avx512bw", &kTable_avx512bw, avx512},
          {"avx512", &kTable_avx512, avx512 && cpu.has(X86::tAVX512_VNNI)}};
#else
#if defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  const bool dot = true;
#else
  const bool dot = false;
#endif
  return {{"neon", &kTable_neon, true}, {"neondot", &kTable_neondot, dot}};
#endif
}

Candidate Choose(const std::vector<Candidate>& candidates) {
  const char* setting = std::getenv("ORT_RECURRENT_TARGET");
  std::string cap = setting ? setting : "", names;
  for (char& c : cap) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  Candidate best{};
  for (const Candidate& candidate : candidates) {
    if (candidate.supported) best = candidate;
    if (cap == candidate.name) return best;
    names += (names.empty() ? "" : ", ") + std::string(candidate.name);
  }
  if (cap.empty()) return best;
  throw std::invalid_argument("ORT_RECURRENT_TARGET must be one of " + names + ", but is '" + cap +
                              "'");
}

}  // namespace

const Cpu& ThisCpu() {
  static const Cpu cpu = [] {
    const std::vector<Candidate> candidates = Candidates();
    const Candidate chosen = Choose(candidates);
    const Target* narrow = chosen.target->f32.lanes > 8 ? candidates[1].target : chosen.target;
    return Cpu{chosen.name, chosen.target, narrow};
  }();
  return cpu;
}

std::vector<std::string> SupportedTargets() {
  std::vector<std::string> names;
  for (const Candidate& candidate : Candidates()) {
    if (candidate.supported) names.emplace_back(candidate.name);
  }
  return names;
}

}  // namespace ort_recurrent::kernels
