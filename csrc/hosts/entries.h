// Reads the cache's entries, whose form docs/cache-format.md gives. Only Python writes them.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "hosts/settings.h"

namespace ort_recurrent::hosts {

struct Entry {
  nlohmann::json record;
  fs::path model;  // empty if it has none
};

// Returns the user's own entry for a key, or else one from `cache add`. Returns nothing for one
// that is damaged, or that a stranger could have written.
std::optional<Entry> ReadEntry(const Settings& settings, const std::string& key);

}  // namespace ort_recurrent::hosts
