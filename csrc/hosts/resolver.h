// Finds the rewritten form of a model by its content: in the cache, or else from the graph pass.
#pragma once

#include <functional>
#include <memory>

#include "hosts/message.h"
#include "hosts/settings.h"

namespace ort_recurrent::hosts {

struct Original {
  fs::path path;  // empty if the host gave bytes
  // Whether the content is the graph as ORT shows it to a provider, and not the model's own bytes.
  bool is_graph;
  // It is not called for a large file that is known to have nothing to gain.
  std::function<Message()> read;
  // It may throw, on a miss, before anything is written.
  std::function<void()> check_before_rewriting{};
};

struct Rewritten {
  // Starts a session over it, and adds the ops that it needs to the options.
  ort::Owned<OrtSession> Load(const OrtEnv* environment, OrtSessionOptions* options) const;

  fs::path path;  // in the cache; if it is empty, the bytes are here
  std::shared_ptr<const std::string> bytes;
  std::string ops;  // with spaces between them
  bool is_one_node = false;
  bool is_cached = false;
};

// Throws LeftAlone if there is nothing to gain.
Rewritten Resolve(const Original& original, const Settings& settings);

}  // namespace ort_recurrent::hosts
