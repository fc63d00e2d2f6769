// Reading files whose names come from a host or a model.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string>

namespace ort_recurrent::hosts {

// Closes a file descriptor.
struct Descriptor {
  explicit Descriptor(int own) : number(own) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { Close(); }
  void Close() {
    if (number >= 0) close(number);
    number = -1;
  }
  int number;
};

// These give nothing unless it is a regular file that can be read. A pipe is not even opened.
std::optional<std::string> ContentOfFile(const std::filesystem::path& path);
std::optional<std::string> DigestOfFile(const std::filesystem::path& path);

}  // namespace ort_recurrent::hosts
