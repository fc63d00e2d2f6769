// Prints one core's FMA peak and how fast it reads arrays of the sizes given as arguments, in
// GFLOP/s and GB/s. limit.py compiles it with the vector width of the instruction set in use.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

using Vector = float __attribute__((vector_size(VECTOR_BYTES)));
constexpr size_t kStreams = 8;

// The median of many short trials, as the benchmarks take it.
template <class Work>
double PerNanosecond(double amount, Work work) {
  std::vector<double> rates;
  for (int trial = 0; trial < 101; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    rates.push_back(amount / time.count());
  }
  std::sort(rates.begin(), rates.end());
  return rates[rates.size() / 2];
}

void Keep(Vector value) {
  volatile Vector sink = value;
  static_cast<void>(sink);
}

double FmaPeak() {
  constexpr int kChains = 12, kRounds = 400000;
  return PerNanosecond(2.0 * kChains * kRounds * sizeof(Vector) / sizeof(float), [] {
    volatile float seed = 0.5f;
    const Vector factor = Vector{} + seed;
    Vector sums[kChains];
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = Vector{} + seed;
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * factor + factor;
    }
#pragma GCC unroll 12
    for (Vector sum : sums) Keep(sum);
  });
}

double ReadRate(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  // An odd number of cache lines in each stream keeps them out of each other's sets.
  const size_t each = (bytes / kStreams / 64 | 1) * 64 / sizeof(Vector);
  const size_t room = (bytes / kHugePage + 2) * kHugePage;
  const size_t passes = (size_t{64} << 20) / bytes + 1;
  Vector* data = static_cast<Vector*>(std::aligned_alloc(kHugePage, room));
  madvise(data, room, MADV_HUGEPAGE);
  std::memset(data, 0, room);
  const double rate = PerNanosecond(double(passes * each * kStreams * sizeof(Vector)), [&] {
    Vector sums[kStreams] = {};
    for (size_t pass = 0; pass < passes; ++pass) {
      for (size_t i = 0; i < each; ++i) {
#pragma GCC unroll 8
        for (size_t s = 0; s < kStreams; ++s) sums[s] += data[s * each + i];
      }
    }
#pragma GCC unroll 8
    for (Vector sum : sums) Keep(sum);
  });
  std::free(data);
  return rate;
}

}  // namespace

int main(int count, char** arguments) {
  std::printf("%f", FmaPeak());
  for (int i = 1; i < count; ++i)
    std::printf(" %f", ReadRate(std::strtoul(arguments[i], nullptr, 10)));
  std::printf("\n");
}
