// What became of a model, in the words of `run --report`.
#pragma once

#include <stdexcept>
#include <string>

namespace ort_recurrent::hosts {

// Thrown, with the reason, when a model is to run as it is and nothing is wrong. Any other
// exception has the same effect, but its reason is a warning.
struct LeftAlone : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Outcome {
  std::string summary;
  bool is_warning = false;
  bool is_rewritten = false;
};

// `rewrite` returns whether the model came from the cache.
template <class Rewrite>
Outcome OutcomeOf(const Rewrite& rewrite) {
  const std::string left = "left as it is: ";
  try {
    return {rewrite() ? "rewritten (from the cache)" : "rewritten", false, true};
  } catch (const LeftAlone& reason) {
    return {left + reason.what()};
  } catch (const std::exception& fault) {
    return {left + fault.what(), true};
  }
}

// Writes a line to standard error.
void Say(const std::string& text);
// Writes the line of `run --report`, and returns true, if the program is running under that.
bool Report(const std::string& model, const Outcome& outcome);

}  // namespace ort_recurrent::hosts
