// SHA-256 (FIPS 180-4), by which the cache knows a model and checks its own files.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace ort_recurrent::hosts {

class Sha256 {
 public:
  Sha256();
  void Add(std::string_view bytes);
  // Returns the digest in hexadecimal. Call it once.
  std::string Finish();

 private:
  std::array<uint32_t, 8> state_;
  std::string pending_;  // less than a block
  uint64_t length_ = 0;
};

std::string DigestOf(std::string_view bytes);

}  // namespace ort_recurrent::hosts
