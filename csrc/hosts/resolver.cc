#include "hosts/resolver.h"

#include <sys/stat.h>

#include <list>
#include <mutex>
#include <set>
#include <thread>

#include "hosts/child.h"
#include "hosts/entries.h"
#include "hosts/files.h"
#include "hosts/outcome.h"
#include "hosts/sha256.h"
#include "ort/register.h"

namespace ort_recurrent::hosts {
namespace {

using nlohmann::json;
using ort::api;

constexpr size_t kMaxModelBytes = size_t{2000} << 20;  // protobuf's limit, less what the pass adds
// A smaller model is hashed too quickly for a stamp to be worth its entry.
constexpr size_t kBytesWorthAStamp = size_t{16} << 20;

// The models that may not go to a disk, so that a program's second session needs no child.
class KeptModels {
 public:
  std::optional<Rewritten> Find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(models_, key, &Kept::first);
    if (found == models_.end()) return std::nullopt;
    models_.splice(models_.begin(), models_, found);
    return found->second;
  }

  void Keep(const std::string& key, Rewritten model) {
    if (model.bytes->size() > kMaxBytes) return;
    const std::lock_guard lock(mutex_);
    model.is_cached = true;
    bytes_ += models_.emplace_front(key, std::move(model)).second.bytes->size();
    for (; bytes_ > kMaxBytes; models_.pop_back()) bytes_ -= models_.back().second.bytes->size();
  }

 private:
  using Kept = std::pair<std::string, Rewritten>;
  static constexpr size_t kMaxBytes = size_t{128} << 20;

  std::mutex mutex_;
  std::list<Kept> models_;  // the last used comes first
  size_t bytes_ = 0;
} kept_models;

// Waits until no other thread is resolving the same key, so that they share one child.
class Turn {
 public:
  explicit Turn(const std::string& key) : own_(getpid(), key) {
    while (!TryToTake()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  ~Turn() {
    const std::lock_guard lock(mutex_);
    taken_.erase(own_);
  }

 private:
  // A forked process inherits the turns of threads that it does not have.
  using Taken = std::pair<pid_t, std::string>;

  bool TryToTake() {
    const std::lock_guard lock(mutex_);
    return taken_.insert(own_).second;
  }

  static inline std::mutex mutex_;
  static inline std::set<Taken> taken_;
  const Taken own_;
};

std::string KeyOf(const char* kind, const std::string& subject, const Settings& settings) {
  return DigestOf(Join(ORT_RECURRENT_BUILD, " ", kind, " ", subject, " ", settings.weights));
}

std::string DigestOfMessage(const Message& content) {
  Sha256 hash;
  for (const std::string_view piece : content.Pieces()) hash.Add(piece);
  return hash.Finish();
}

// A stamp may miss a change, so it only ever decides that a model is left alone.
std::string StampOf(const fs::path& file) {
  struct stat status;
  if (stat(file.c_str(), &status)) return {};
  return Join(file.string(), " ", status.st_ino, " ", status.st_size, " ", status.st_mtime, " ",
              status.st_ctime);
}

void CheckHasGain(const json& record) {
  if (record.contains("no_gain")) throw LeftAlone(record.at("no_gain").get<std::string>());
}

Rewritten RewrittenOf(const json& record) {
  Rewritten model;
  for (const json& op : record.at("ops")) model.ops += Join(op.get<std::string>(), " ");
  model.is_one_node = record.at("is_one_node").get<bool>();
  return model;
}

std::optional<Rewritten> LookUp(const std::string& key, const fs::path& model_folder,
                                const Settings& settings) {
  std::optional<Entry> entry = ReadEntry(settings, key);
  if (entry && entry->record.contains("data_files")) {
    std::string parts = key;
    for (const json& name : entry->record.at("data_files")) {
      if (model_folder.empty()) throw LeftAlone("its external data cannot be read");
      parts += " " + DigestOfFile(model_folder / name.get<std::string>()).value_or("");
    }
    entry = ReadEntry(settings, DigestOf(parts));
  }
  if (!entry) return std::nullopt;
  CheckHasGain(entry->record);
  Rewritten model = RewrittenOf(entry->record);
  model.path = entry->model;
  return model;
}

}  // namespace

Rewritten Resolve(const Original& original, const Settings& settings) {
  // A file with no name, such as a memfd, counts as bytes.
  std::error_code ignored;
  const fs::path file = original.path.empty() ? "" : fs::canonical(original.path, ignored);
  const fs::path folder = file.empty() ? "" : fs::absolute(original.path).parent_path();
  const char* const kind = original.is_graph ? "graph" : "model";
  const std::string stamp = KeyOf("stamp", Join(kind, " ", StampOf(file)), settings);
  if (!file.empty() && !settings.adds_to_cache) LookUp(stamp, folder, settings);

  const Message content = original.read();
  if (content.size() > kMaxModelBytes) throw LeftAlone("it is past 2 GB");
  const std::string digest = DigestOfMessage(content), key = KeyOf(kind, digest, settings);
  const Turn turn(key);
  std::optional<Rewritten> model = kept_models.Find(key);
  if (!model) model = LookUp(key, folder, settings);
  if (model) {
    model->is_cached = true;
    return *model;
  }

  const fs::path python = settings.Python();
  if (original.check_before_rewriting) original.check_before_rewriting();
  Strings arguments = {"--key=" + key, "--digest=" + digest, Join("--kind=", kind),
                       "--cache=" + settings.cache.string(), "--weights=" + settings.weights};
  if (!file.empty()) {
    arguments.push_back("--file=" + file.string());
    arguments.push_back("--folder=" + folder.string());
    if (content.size() > kBytesWorthAStamp) arguments.push_back("--stamp=" + stamp);
  }
  if (settings.adds_to_cache) arguments.push_back("--add");
  std::string answer = AskChild(python, arguments, content);
  const size_t line_end = answer.find('\n');
  const json record = json::parse(answer.substr(0, line_end), nullptr, false);
  answer.erase(0, line_end + 1);
  if (!record.is_object())
    Fail(python.string(), " gave no answer; are ort-recurrent's dependencies installed there?");
  if (record.contains("fault")) Fail(record.at("fault").get<std::string>());
  CheckHasGain(record);
  if (answer.empty()) {
    if (!(model = LookUp(key, folder, settings))) Fail("its new entry in the cache cannot be read");
    return *model;
  }
  model = RewrittenOf(record);
  model->bytes = std::make_shared<const std::string>(std::move(answer));
  const bool key_covers_all = !record.contains("data_files");
  if (key_covers_all && !settings.is_cache_off) kept_models.Keep(key, *model);
  return *model;
}

ort::Owned<OrtSession> Rewritten::Load(const OrtEnv* environment,
                                       OrtSessionOptions* options) const {
  ort::Check(ort::RegisterOwnOps(options, api, ops.c_str()));
  try {
    return {bytes ? ort::Get<OrtSession*>(api->CreateSessionFromArray, environment, bytes->data(),
                                          bytes->size(), options)
                  : ort::Get<OrtSession*>(api->CreateSession, environment, path.c_str(), options),
            api->ReleaseSession};
  } catch (const std::runtime_error& error) {
    Fail("rewritten, it gave: ", error.what());
  }
}

}  // namespace ort_recurrent::hosts
