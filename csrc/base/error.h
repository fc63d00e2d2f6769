// Errors, and size arithmetic that turns overflow into one. Adapters catch them, add the node's
// name and hand them to the host.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace ort_recurrent {

template <class... Pieces>
std::string Join(const Pieces&... pieces) {
  std::string text;
  const auto append = [&text](const auto& piece) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(piece)>>) {
      text += std::to_string(piece);
    } else {
      text += piece;
    }
  };
  (append(pieces), ...);
  return text;
}

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(const Pieces&... pieces) {
  throw std::invalid_argument(Join(pieces...));
}

// Returns the text with anything but printable ASCII escaped.
inline std::string Escaped(const std::string& text) {
  std::string escaped;
  for (const unsigned char c : text) {
    if (c >= ' ' && c <= '~') {
      escaped += static_cast<char>(c);
    } else {
      escaped += {'\\', 'x', "0123456789abcdef"[c >> 4], "0123456789abcdef"[c & 15]};
    }
  }
  return escaped;
}

// Text from a model, for a message: short, and escaped.
inline std::string Quoted(const std::string& text) {
  constexpr size_t kLongest = 200;
  return Join("'", Escaped(text.substr(0, kLongest)), text.size() > kLongest ? "...'" : "'");
}

// Sizes stay below this, so that a few of them can be added or rounded up without a check.
inline constexpr size_t kMaxSize = size_t{1} << 48;

inline size_t CheckedProduct(size_t a, size_t b) {
  size_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxSize) {
    Fail("a size of ", a, " times ", b, " is too large");
  }
  return product;
}

constexpr size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t RoundUp(size_t a, size_t b) { return CeilDiv(a, b) * b; }

}  // namespace ort_recurrent
