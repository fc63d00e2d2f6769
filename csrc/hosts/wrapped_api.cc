// The C API that a program gets under `run`: ORT's own, but for the functions that start a session.
#include <link.h>

#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "hosts/files.h"
#include "hosts/outcome.h"
#include "hosts/probes.h"
#include "hosts/register.h"
#include "hosts/resolver.h"
#include "hosts/versions.h"

namespace ort_recurrent::hosts {
namespace {

using ort::api;

// ORT has no getters for some settings, so their setters leave this reason in the options.
constexpr char kObstacleEntry[] = "ort_recurrent.obstacle";
constexpr char kFixesSizes[] = "the options fix the size of a free axis";

// A later release has a longer table than our headers know, and nothing tells its length.
constexpr size_t kMostTableBytes = 2048 * sizeof(void*);
constexpr size_t kMostRuntimes = 8;

// What the host asked to load: a path, or else bytes.
struct Source {
  const char* path;
  std::string_view bytes;
};

bool Rewrite(const OrtEnv* environment, Source source, const OrtSessionOptions* given,
             OrtSession** session) {
  const ort::Owned<OrtSessionOptions> options = CopyOf(given);
  const Settings settings(options.get());
  const fs::path path = source.path ? source.path : "";
  settings.CheckSelected(path);
  if (const auto obstacle = ort::ConfigEntry(options.get(), kObstacleEntry))
    throw LeftAlone(*obstacle);
  std::optional<std::string> content;
  const auto read = [&] {
    CheckOnlyCpu(environment, options.get());
    if (!source.path) return Message::Over(source.bytes);
    if (!(content = ContentOfFile(path))) throw LeftAlone("it is not a file that can be read");
    return Message::Over(*content);
  };
  const Rewritten rewritten = Resolve({path, false, read}, settings);
  content.reset();
  *session = rewritten.Load(environment, options.get()).release();
  return rewritten.is_cached;
}

// Returns whether it has started a session over the rewritten model.
bool TryRewritten(const OrtApi* table, const OrtEnv* environment, Source source,
                  const OrtSessionOptions* options, OrtSession** session) noexcept {
  api = table;
  Outcome outcome;
  ort::Succeeded(ort::Guarded({}, [&] {
    const bool is_valid = environment && session && (source.path || source.bytes.data());
    if (!is_valid || (options && ort::ConfigEntry(options, kHasProviderEntry))) return;
    outcome = OutcomeOf([&] { return Rewrite(environment, source, options, session); });
    const std::string model =
        source.path ? source.path : Join("a model of ", source.bytes.size(), " bytes");
    if (!Report(model, outcome) && outcome.is_warning) Say(Join(model, ": ", outcome.summary));
  }));
  return outcome.is_rewritten;
}

size_t ReadableBytesFrom(const void* address) {
  struct Search {
    uintptr_t address;
    size_t bytes = sizeof(OrtApi);
  } search{reinterpret_cast<uintptr_t>(address)};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* context) {
        Search& own = *static_cast<Search*>(context);
        for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          const uintptr_t offset = own.address - (library->dlpi_addr + segment.p_vaddr);
          if (segment.p_type == PT_LOAD && offset < segment.p_memsz)
            own.bytes = segment.p_memsz - offset;
        }
        return 0;
      },
      &search);
  return search.bytes;
}

// One of the runtimes in the process. ORT's functions take no context, so each needs its own code.
template <size_t kSlot>
class Wrapped {
 public:
  // Returns null if the slot serves another runtime.
  static const OrtApiBase* Wrap(const OrtApiBase* base) {
    const OrtApi* const table = base->GetApi(ort::kApiVersion);
    if (real_base_) {
      // One that has been unloaded may be followed by another at the same address.
      const bool is_same =
          base == real_base_ && table == real_ && base->GetVersionString() == version_;
      return is_same ? &base_ : nullptr;
    }
    version_ = base->GetVersionString();
    real_base_ = base;
    real_ = table;
    CopyTable();
    ReplaceFunctions();
    base_ = {GetApi, base->GetVersionString};
    return &base_;
  }

 private:
  static const OrtApi* GetApi(uint32_t version) noexcept {
    const OrtApi* const table = real_base_->GetApi(version);
    return table == real_ ? &table_.known : table;
  }

  [[gnu::no_sanitize_address]] static void CopyTable() {
    const size_t words = std::min(ReadableBytesFrom(real_), kMostTableBytes) / sizeof(void*);
    const auto* const from = reinterpret_cast<void* const volatile*>(real_);
    for (size_t i = 0; i < words; ++i) table_.words[i] = from[i];
  }

  template <auto kSetter, const char* kReason, class... Arguments>
  static OrtStatus* Watched(OrtSessionOptions* options, Arguments... arguments) noexcept {
    if (OrtStatus* const status = (real_->*kSetter)(options, arguments...)) return status;
    int has_obstacle = 0;
    if (OrtStatus* const status =
            real_->HasSessionConfigEntry(options, kObstacleEntry, &has_obstacle))
      return status;
    return has_obstacle ? nullptr : real_->AddSessionConfigEntry(options, kObstacleEntry, kReason);
  }

  static OrtStatus* SetSavedPath(OrtSessionOptions* options, const char* path) noexcept {
    if (!path || !*path) return real_->SetOptimizedModelFilePath(options, path);
    return Watched<&OrtApi::SetOptimizedModelFilePath, kSavesModel>(options, path);
  }

  // `rest` ends with the place for the session. A container of weights has nothing to share with
  // ours.
  template <auto kCreate, class... Rest>
  static OrtStatus* FromPath(const OrtEnv* environment, const char* path,
                             const OrtSessionOptions* options, Rest... rest) noexcept {
    if (TryRewritten(real_, environment, {path, {}}, options,
                     std::get<OrtSession**>(std::tuple(rest...))))
      return nullptr;
    return (real_->*kCreate)(environment, path, options, rest...);
  }

  template <auto kCreate, class... Rest>
  static OrtStatus* FromBytes(const OrtEnv* environment, const void* data, size_t size,
                              const OrtSessionOptions* options, Rest... rest) noexcept {
    const Source source{nullptr, {static_cast<const char*>(data), size}};
    if (TryRewritten(real_, environment, source, options,
                     std::get<OrtSession**>(std::tuple(rest...))))
      return nullptr;
    return (real_->*kCreate)(environment, data, size, options, rest...);
  }

  static void ReplaceFunctions() {
#define ORT_RECURRENT_WATCH(setter, reason) table_.known.setter = Watched<&OrtApi::setter, reason>
#define ORT_RECURRENT_REPLACE(creator, by) table_.known.creator = by<&OrtApi::creator>
    ORT_RECURRENT_WATCH(AddInitializer, kOwnWeights);
    ORT_RECURRENT_WATCH(AddExternalInitializers, kOwnWeights);
    ORT_RECURRENT_WATCH(AddExternalInitializersFromFilesInMemory, kOwnWeights);
    ORT_RECURRENT_WATCH(AddFreeDimensionOverride, kFixesSizes);
    ORT_RECURRENT_WATCH(AddFreeDimensionOverrideByName, kFixesSizes);
    ORT_RECURRENT_REPLACE(CreateSession, FromPath);
    ORT_RECURRENT_REPLACE(CreateSessionWithPrepackedWeightsContainer, FromPath);
    ORT_RECURRENT_REPLACE(CreateSessionFromArray, FromBytes);
    ORT_RECURRENT_REPLACE(CreateSessionFromArrayWithPrepackedWeightsContainer, FromBytes);
    table_.known.SetOptimizedModelFilePath = SetSavedPath;
  }

  union Table {
    OrtApi known;
    void* words[kMostTableBytes / sizeof(void*)];
  };

  static inline const OrtApiBase* real_base_;
  static inline const OrtApi* real_;
  static inline std::string version_;
  static inline OrtApiBase base_;
  static inline Table table_;
};

template <size_t... kSlots>
const OrtApiBase* WrapInSomeSlot(const OrtApiBase* base, std::index_sequence<kSlots...>) {
  for (const auto wrap : {Wrapped<kSlots>::Wrap...}) {
    if (const OrtApiBase* const wrapped = wrap(base)) return wrapped;
  }
  return base;
}

}  // namespace
}  // namespace ort_recurrent::hosts

// The preloaded library calls this with what ORT's own OrtGetApiBase returns.
extern "C" ORT_RECURRENT_EXPORT const OrtApiBase* OrtRecurrentWrapApi(const OrtApiBase* base) {
  namespace hosts = ort_recurrent::hosts;
  static std::mutex wrapping;
  const std::lock_guard lock(wrapping);
  if (hosts::IsAtLeast(base, ort_recurrent::ort::kApiVersion))
    return hosts::WrapInSomeSlot(base, std::make_index_sequence<hosts::kMostRuntimes>());
  static const OrtApiBase* last_told = nullptr;
  if (std::exchange(last_told, base) != base) hosts::Say(hosts::TooOld(base));
  return base;
}
