// Finds out what is in a session's options. ORT cannot list that, so we load tiny models with
// copies of them, and see what comes out. Each check throws LeftAlone if a rewrite would not do as
// stock.
#pragma once

#include "base/attributes.h"
#include "ort/api.h"

namespace ort_recurrent::hosts {

inline constexpr char kProviderName[] = "OrtRecurrentExecutionProvider";

// A copy of options still holds our provider. This entry tells it to take no node, or a probe's.
inline constexpr char kRoleEntry[] = "ort_recurrent.role";
inline constexpr char kTakesNothing[] = "nothing", kTakesProbe[] = "probe";
inline constexpr char kProbeOp[] = "LRN";

inline constexpr char kOwnWeights[] = "the options supply weights of their own";
inline constexpr char kSavesModel[] =
    "the options save the optimised model, which must open without our ops";

ort::Owned<OrtSessionOptions> CopyOf(const OrtSessionOptions* options);
// Returns a copy for a session that the host never sees. It writes no file and no log.
ort::Owned<OrtSessionOptions> HiddenCopyOf(const OrtSessionOptions* options);
void UseNoThreads(OrtSessionOptions* options);

void CheckOnlyCpu(const OrtEnv* environment, const OrtSessionOptions* options);
// Checks that too, and that the options replace none of these weights, and save no model. Under
// `run`, the setters tell of those.
void CheckOptionsOfProvider(const OrtEnv* environment, const OrtSessionOptions* options,
                            const Strings& initializers);
// Checks that they hold no files of external data in memory, which must not reach the cache.
void CheckHoldsNoFiles(const OrtEnv* environment, const OrtSessionOptions* options);

}  // namespace ort_recurrent::hosts
