#include "hosts/sha256.h"

#include <bit>

#if defined(__x86_64__)
#include <immintrin.h>
#define XBYAK_ONLY_CLASS_CPU
#define XBYAK_CPU_CACHE 0
#include <xbyak/xbyak_util.h>
#endif

namespace ort_recurrent::hosts {
namespace {

using State = std::array<uint32_t, 8>;
constexpr size_t kBlock = 64;

// Returns the first 32 bits of the fraction of a root of each of the first primes.
template <size_t kCount>
constexpr std::array<uint32_t, kCount> RootsOfPrimes(int degree) {
  std::array<uint32_t, kCount> fractions{};
  for (uint64_t number = 2, found = 0; found < kCount; ++number) {
    bool is_prime = true;
    for (uint64_t factor = 2; factor * factor <= number; ++factor) is_prime &= number % factor != 0;
    if (!is_prime) continue;
    uint64_t root = 0;
    for (int bit = 35; bit >= 0; --bit) {
      const uint64_t guess = root | uint64_t{1} << bit;
      __uint128_t power = 1;
      for (int i = 0; i < degree; ++i) power *= guess;
      if (power <= __uint128_t{number} << 32 * degree) root = guess;
    }
    fractions[found++] = uint32_t(root);
  }
  return fractions;
}

constexpr State kFirstState = RootsOfPrimes<8>(2);
constexpr std::array<uint32_t, 64> kRoundConstants = RootsOfPrimes<64>(3);

void CompressPlainly(State& state, std::string_view blocks) {
  using std::rotr;
  for (; !blocks.empty(); blocks.remove_prefix(kBlock)) {
    std::array<uint32_t, 64> words{};
    for (size_t i = 0; i < kBlock; ++i) words[i / 4] = words[i / 4] << 8 | uint8_t(blocks[i]);
    for (size_t i = 16; i < words.size(); ++i) {
      const uint32_t far = words[i - 15], near = words[i - 2];
      words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
                 (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
    }
    auto [a, b, c, d, e, f, g, h] = state;
#pragma GCC unroll 8
    for (size_t i = 0; i < words.size(); ++i) {
      const uint32_t choice = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
      const uint32_t first =
          h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + choice + kRoundConstants[i] + words[i];
      const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + majority;
      h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    const State last = {a, b, c, d, e, f, g, h};
    for (size_t i = 0; i < state.size(); ++i) state[i] += last[i];
  }
}

#if defined(__x86_64__)
// Five times as fast, which a start from the cache needs to keep up with stock ORT's.
[[gnu::target("sha,sse4.1")]] void CompressWithShaInstructions(State& state,
                                                               std::string_view blocks) {
  const auto load = [](const void* data) {
    return _mm_loadu_si128(static_cast<const __m128i*>(data));
  };
  const __m128i big_endian = _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
  // The instructions keep the eight words in this order.
  constexpr std::array<size_t, 8> kOrder = {5, 4, 1, 0, 7, 6, 3, 2};
  State lanes;
  for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = state[kOrder[i]];
  __m128i abef = load(&lanes[0]), cdgh = load(&lanes[4]);
  for (; !blocks.empty(); blocks.remove_prefix(kBlock)) {
    const __m128i abef_before = abef, cdgh_before = cdgh;
    __m128i words[16];
#pragma GCC unroll 16
    for (size_t i = 0; i < 16; ++i) {
      if (i < 4) {
        words[i] = _mm_shuffle_epi8(load(&blocks[16 * i]), big_endian);
      } else {
        const __m128i far = _mm_sha256msg1_epu32(words[i - 4], words[i - 3]);
        const __m128i seventh_last = _mm_alignr_epi8(words[i - 1], words[i - 2], 4);
        words[i] = _mm_sha256msg2_epu32(_mm_add_epi32(far, seventh_last), words[i - 1]);
      }
      const __m128i added = _mm_add_epi32(words[i], load(&kRoundConstants[4 * i]));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, added);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_unpackhi_epi64(added, added));
    }
    abef = _mm_add_epi32(abef, abef_before);
    cdgh = _mm_add_epi32(cdgh, cdgh_before);
  }
  _mm_storeu_si128(reinterpret_cast<__m128i*>(&lanes[0]), abef);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(&lanes[4]), cdgh);
  for (size_t i = 0; i < lanes.size(); ++i) state[kOrder[i]] = lanes[i];
}
#endif

// Single blocks take the plain way on every CPU, so that no machine leaves it untested.
void Compress(State& state, std::string_view blocks) {
#if defined(__x86_64__)
  static const bool has_sha = Xbyak::util::Cpu().has(Xbyak::util::Cpu::tSHA);
  if (has_sha && blocks.size() > kBlock) return CompressWithShaInstructions(state, blocks);
#endif
  CompressPlainly(state, blocks);
}

}  // namespace

Sha256::Sha256() : state_(kFirstState) {}

void Sha256::Add(std::string_view bytes) {
  length_ += bytes.size();
  if (!pending_.empty()) {
    const std::string_view filling = bytes.substr(0, kBlock - pending_.size());
    pending_ += filling;
    bytes.remove_prefix(filling.size());
    if (pending_.size() < kBlock) return;
    Compress(state_, pending_);
  }
  const size_t whole = bytes.size() / kBlock * kBlock;
  Compress(state_, bytes.substr(0, whole));
  pending_ = bytes.substr(whole);
}

std::string Sha256::Finish() {
  std::string padding = "\x80";
  padding.append((2 * kBlock - 9 - pending_.size()) % kBlock, '\0');
  for (int shift = 56; shift >= 0; shift -= 8) padding += char(length_ * 8 >> shift);
  Add(padding);
  std::string digest;
  for (const uint32_t word : state_) {
    for (int shift = 28; shift >= 0; shift -= 4) digest += "0123456789abcdef"[word >> shift & 15];
  }
  return digest;
}

std::string DigestOf(std::string_view bytes) {
  Sha256 hash;
  hash.Add(bytes);
  return hash.Finish();
}

}  // namespace ort_recurrent::hosts
