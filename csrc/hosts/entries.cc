#include "hosts/entries.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "hosts/files.h"
#include "hosts/sha256.h"

namespace ort_recurrent::hosts {
namespace {

// Root, and whoever owns our code, could change the answers anyway.
bool MayAdd(uid_t user) {
  struct stat library;
  return user == 0 || (stat(OwnLibrary().c_str(), &library) == 0 && user == library.st_uid);
}

std::optional<Entry> Read(const fs::path& cache, const std::string& name, bool is_added) {
  const fs::path folder = cache / (name + ".entry");
  struct stat status;
  if (lstat(folder.c_str(), &status) || !S_ISDIR(status.st_mode)) return std::nullopt;
  const bool has_trusted_owner = status.st_uid == geteuid() || (is_added && MayAdd(status.st_uid));
  if (!has_trusted_owner || status.st_mode & (S_IWGRP | S_IWOTH)) return std::nullopt;

  const std::string content = ContentOfFile(folder / "record").value_or("");
  const size_t line_end = content.find('\n');
  const std::string text = content.substr(line_end + 1);
  if (content.substr(0, line_end) != DigestOf(text)) return std::nullopt;
  const nlohmann::json parsed = nlohmann::json::parse(text);
  if (parsed.at("key") != name) return std::nullopt;
  Entry entry{parsed.at("record"), {}};
  for (const auto& [file, digest] : parsed.at("files").items()) {
    if (DigestOfFile(folder / file) != digest.get<std::string>()) return std::nullopt;
    if (file.ends_with(".onnx")) entry.model = folder / file;
  }
  utimensat(AT_FDCWD, folder.c_str(), nullptr, 0);  // the least recently used go first
  return entry;
}

}  // namespace

std::optional<Entry> ReadEntry(const Settings& settings, const std::string& key) {
  if (settings.cache.empty()) return std::nullopt;
  if (!settings.adds_to_cache) {
    if (auto own = Read(settings.cache, DigestOf(Join(key, " ", geteuid())), false)) return own;
  }
  return Read(settings.cache, key, true);
}

}  // namespace ort_recurrent::hosts
