#include "hosts/settings.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <strings.h>
#include <unistd.h>

#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/attributes.h"
#include "hosts/outcome.h"

namespace ort_recurrent::hosts {
namespace {

constexpr char kPythonVariable[] = "ORT_RECURRENT_PYTHON";

bool IsPrivileged() {
#if defined(__linux__)
  return getauxval(AT_SECURE);
#else
  return issetugid();
#endif
}

bool IsOff(const std::string& setting) { return strcasecmp(setting.c_str(), "off") == 0; }

// As `cache_folder` does in Python.
fs::path CacheFolder(const std::string& chosen) {
  const std::string home = Variable("HOME");
  if (chosen.starts_with("~/")) return home.empty() ? "" : home + chosen.substr(1);
  if (!chosen.empty()) return fs::absolute(chosen);
#if defined(__APPLE__)
  const fs::path usual = fs::path(home) / "Library/Caches";
#else
  const fs::path usual = fs::path(home) / ".cache";
#endif
  const std::string named = Variable("XDG_CACHE_HOME");
  const fs::path folder = (named.empty() ? usual : fs::path(named)) / "ort-recurrent";
  return folder.is_absolute() ? folder : "";
}

// As `Selection` does in Python: the pattern fits the whole path, or as many of its last parts as
// it has itself.
bool Matches(const std::string& name, const std::string& pattern) {
  std::string_view end = name;
  while (std::ranges::count(end, '/') > std::ranges::count(pattern, '/'))
    end.remove_prefix(end.find('/') + 1);
  const auto fits = [&](const char* text) { return !fnmatch(pattern.c_str(), text, FNM_NOESCAPE); };
  return end == pattern || fits(name.c_str()) || fits(end.data());
}

// A package in PREFIX/lib/python3.N/site-packages belongs to PREFIX/bin/python3.N.
fs::path PythonOfInstallation() {
#if defined(ORT_RECURRENT_CHECKOUT_PYTHON)
  return ORT_RECURRENT_CHECKOUT_PYTHON;
#else
  const fs::path version = OwnLibrary().parent_path().parent_path().parent_path();
  if (!version.filename().string().starts_with("python3")) return {};
  return version.parent_path().parent_path() / "bin" / version.filename();
#endif
}

}  // namespace

std::string Variable(const char* name) {
  const char* const value = IsPrivileged() ? nullptr : std::getenv(name);
  return value ? value : "";
}

const fs::path& OwnLibrary() {
  static const fs::path path = [] {
    Dl_info info;
    if (!dladdr(kPythonVariable, &info)) Fail("the library cannot find its own file");
    return fs::canonical(info.dli_fname);
  }();
  return path;
}

Settings::Settings(const OrtSessionOptions* options) {
  const auto entry = [&](const char* key) { return ort::ConfigEntry(options, key); };
  if (IsPrivileged()) throw LeftAlone("the program runs with another user's rights");
  if (entry("ep.context_enable") == "1") throw LeftAlone("the options save a compiled model");
  if (!entry("session.model_external_initializers_file_folder_path").value_or("").empty())
    throw LeftAlone("the options name a folder for external data");
  weights = entry(kWeightsEntry).value_or(Variable("ORT_RECURRENT_RUN_WEIGHTS"));
  python_ = entry(kPythonEntry).value_or(Variable(kPythonVariable));
  adds_to_cache = entry(kAddsEntry).has_value();
  const std::string chosen = Variable("ORT_RECURRENT_CACHE");
  is_cache_off = IsOff(chosen);
  if (!is_cache_off) cache = CacheFolder(chosen);
}

void Settings::CheckSelected(const fs::path& model) const {
  const std::string patterns = Variable("ORT_RECURRENT_RUN_PATTERNS");
  if (patterns.empty() || adds_to_cache) return;
  const auto [only, skip] = nlohmann::json::parse(patterns).get<std::pair<Strings, Strings>>();
  Strings names = {"<bytes>"};
  if (std::error_code ignored; !model.empty())
    names = {fs::absolute(model).lexically_normal(), fs::weakly_canonical(model, ignored)};
  const auto fits = [&](const std::string& pattern) {
    return std::ranges::any_of(names,
                               [&](const std::string& name) { return Matches(name, pattern); });
  };
  if (const auto pattern = std::ranges::find_if(skip, fits); pattern != skip.end())
    throw LeftAlone(Join("it matches '", *pattern, "' in skip"));
  if (only.empty() || std::ranges::any_of(only, fits)) return;
  std::string listed;
  for (const std::string& pattern : only)
    listed += Join(listed.empty() ? "'" : ", '", pattern, "'");
  throw LeftAlone(Join("it matches none of ", listed, " in only"));
}

fs::path Settings::Python() const {
  const std::string missed = "it is not in the cache, and ";
  if (IsOff(python_)) Fail(missed, "Python may not be started; see `ort-recurrent cache add`");
  const fs::path python = python_.empty() ? PythonOfInstallation() : fs::path(python_);
  if (python.is_absolute() && access(python.c_str(), X_OK) == 0) return python;
  Fail(missed, "no Python was found", python.empty() ? "" : " at " + python.string(),
       "; give an absolute path in ", kPythonVariable, ", or see `ort-recurrent cache add`");
}

}  // namespace ort_recurrent::hosts
