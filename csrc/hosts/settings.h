// What the environment and a session's options ask of the resolver.
#pragma once

#include <filesystem>
#include <string>

#include "ort/api.h"

namespace ort_recurrent::hosts {

namespace fs = std::filesystem;

inline constexpr char kPythonEntry[] = "ort_recurrent.python";
inline constexpr char kWeightsEntry[] = "ort_recurrent.weights";
// `cache add` sets this, on options of its own.
inline constexpr char kAddsEntry[] = "ort_recurrent.adds_to_cache";

// Returns an environment variable. It is empty if not set, and always in a setuid program.
std::string Variable(const char* name);
// Returns the path of the library that this code is in.
const fs::path& OwnLibrary();

struct Settings {
  // Throws LeftAlone if the options rule out any rewrite.
  explicit Settings(const OrtSessionOptions* options);

  // Throws LeftAlone if `run --only` or `--skip` leaves the model out. Bytes have an empty path.
  void CheckSelected(const fs::path& model) const;
  // Throws if there is none, or none may be started.
  fs::path Python() const;

  std::string weights;  // their type, or empty to keep it
  bool is_cache_off;
  fs::path cache;  // empty if there is no folder
  bool adds_to_cache;

 private:
  std::string python_;
};

}  // namespace ort_recurrent::hosts
