// Runs the graph pass in a child process: `runtime/hosts/child.py`.
#pragma once

#include "base/attributes.h"
#include "hosts/message.h"
#include "hosts/settings.h"

namespace ort_recurrent::hosts {

// Gives it the model on its standard input, and returns its answer, or nothing if it gave none.
// Throws if it cannot start or takes too long.
std::string AskChild(const fs::path& python, const Strings& arguments, const Message& model);

}  // namespace ort_recurrent::hosts
