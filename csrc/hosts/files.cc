#include "hosts/files.h"

#include <fcntl.h>

#include <cerrno>

#include "hosts/sha256.h"

namespace ort_recurrent::hosts {
namespace {

template <class Take>
bool ReadBlocks(const std::filesystem::path& path, const Take& take) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  std::string block(size_t{64} << 10, '\0');
  for (;;) {
    const ssize_t count = read(file.number, block.data(), block.size());
    if (count > 0) take(std::string_view(block).substr(0, size_t(count)));
    if (count == 0 || (count < 0 && errno != EINTR)) return count == 0;
  }
}

}  // namespace

std::optional<std::string> ContentOfFile(const std::filesystem::path& path) {
  std::string content;
  if (!ReadBlocks(path, [&](std::string_view block) { content += block; })) return std::nullopt;
  return content;
}

std::optional<std::string> DigestOfFile(const std::filesystem::path& path) {
  Sha256 hash;
  if (!ReadBlocks(path, [&](std::string_view block) { hash.Add(block); })) return std::nullopt;
  return hash.Finish();
}

}  // namespace ort_recurrent::hosts
