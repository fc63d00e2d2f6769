#include "hosts/outcome.h"

#include <unistd.h>

#include <cstdio>

#include "base/error.h"
#include "hosts/settings.h"

namespace ort_recurrent::hosts {

void Say(const std::string& text) {
  std::fputs(Join("ort-recurrent: ", Escaped(text), "\n").c_str(), stderr);
}

bool Report(const std::string& model, const Outcome& outcome) {
  const std::string mark = Variable("ORT_RECURRENT_RUN_REPORT");
  if (mark.empty()) return false;
  Say(Join(model, ": ", outcome.summary));
  rmdir(mark.c_str());  // which tells `run` that a model was reached
  return true;
}

}  // namespace ort_recurrent::hosts
