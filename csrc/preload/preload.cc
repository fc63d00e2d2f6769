// The library that `ort-recurrent run` preloads into every process. It needs only libc, and does
// nothing until a program asks for ORT's C API: by linking OrtGetApiBase, or through dlsym. Then it
// loads the rewrite library, which wraps that API.
#include <dlfcn.h>
#include <limits.h>
#include <link.h>

#include <cstdio>
#include <cstring>

#include "base/exported.h"

struct OrtApiBase {
  const void* (*get_api)(unsigned version);
  const char* (*get_version)();
};
extern "C" ORT_RECURRENT_EXPORT const OrtApiBase* OrtGetApiBase();

namespace {

using GetBase = const OrtApiBase* (*)();
using Dlsym = void* (*)(void*, const char*);

constexpr char kEntryPoint[] = "OrtGetApiBase";
#if defined(__x86_64__)
constexpr char kOldestGlibc[] = "GLIBC_2.2.5";
#else
constexpr char kOldestGlibc[] = "GLIBC_2.17";
#endif

// Returns the one that the program would have had. Threads that race here store the same value.
Dlsym RealDlsym() {
  static Dlsym found = nullptr;
  Dlsym real = __atomic_load_n(&found, __ATOMIC_RELAXED);
  if (!real) real = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", kOldestGlibc));
  __atomic_store_n(&found, real, __ATOMIC_RELAXED);
  return real;
}

Dl_info LibraryAt(const void* address) {
  Dl_info library{};
  dladdr(address, &library);
  return library;
}

bool IsOurs(const void* address) {
  return LibraryAt(address).dli_fbase == LibraryAt(kEntryPoint).dli_fbase;
}

// Returns ORT's own function, from a loaded library or from those that it needs.
GetBase EntryPointFor(const char* path) {
  void* const library = path && *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!library) return nullptr;
  void* const function = RealDlsym()(library, kEntryPoint);
  dlclose(library);
  return function && !IsOurs(function) ? reinterpret_cast<GetBase>(function) : nullptr;
}

// Copies the path of the library at this place in the loader's list. False if there is none.
bool PathOfLibrary(int place, char (&path)[PATH_MAX]) {
  struct Search {
    int left;
    char* path;
  } search{place, path};
  return dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* context) {
        Search& own = *static_cast<Search*>(context);
        if (own.left-- > 0) return 0;
        std::snprintf(own.path, PATH_MAX, "%s", library->dlpi_name);
        return 1;
      },
      &search);
}

GetBase NextEntryPoint() { return reinterpret_cast<GetBase>(RealDlsym()(RTLD_NEXT, kEntryPoint)); }

// A process may hold several runtimes, and one that came with a plugin is visible only from that.
GetBase EntryPointOfCaller(const void* caller) {
  GetBase found = EntryPointFor(LibraryAt(caller).dli_fname);
  if (!found) found = NextEntryPoint();
  // After a tail call, the address is that of the caller's caller.
  char path[PATH_MAX];
  for (int place = 0; !found && PathOfLibrary(place, path); ++place) found = EntryPointFor(path);
  dlerror();
  return found;
}

const OrtApiBase* Wrapped(const OrtApiBase* base) {
  const char* const own = LibraryAt(kEntryPoint).dli_fname;
  const char* const slash = std::strrchr(own, '/');
  char path[PATH_MAX];
  std::snprintf(path, sizeof path, "%.*slibort_recurrent_rewrite.so",
                slash ? int(slash - own + 1) : 0, own);
  void* const library = dlopen(path, RTLD_NOW);
  void* const wrap = library ? RealDlsym()(library, "OrtRecurrentWrapApi") : nullptr;
  if (wrap) return reinterpret_cast<const OrtApiBase* (*)(const OrtApiBase*)>(wrap)(base);
  std::fprintf(stderr, "ort-recurrent: models are left as they are: %s\n", dlerror());
  return base;
}

// What dlsym gives in place of ORT's function. It takes no context, so each runtime needs its own.
GetBase stood_for[8];
template <int kSlot>
const OrtApiBase* StandIn() {
  return Wrapped(stood_for[kSlot]());
}
constexpr GetBase kStandIns[] = {StandIn<0>, StandIn<1>, StandIn<2>, StandIn<3>,
                                 StandIn<4>, StandIn<5>, StandIn<6>, StandIn<7>};

void* FindEntryPoint(void* handle, const char* name) {
  // The real one would search from us, and not from the caller, so it may miss or find our own.
  const bool is_relative = handle == RTLD_DEFAULT || handle == RTLD_NEXT;
  void* const function = handle == RTLD_NEXT ? nullptr : RealDlsym()(handle, name);
  GetBase real = function && !IsOurs(function) ? reinterpret_cast<GetBase>(function) : nullptr;
  if (!real && is_relative) real = EntryPointFor(LibraryAt(__builtin_return_address(0)).dli_fname);
  if (!real && (is_relative || function)) real = NextEntryPoint();
  if (!real) return nullptr;
  for (size_t slot = 0; slot < sizeof kStandIns / sizeof *kStandIns; ++slot) {
    GetBase held = nullptr;
    __atomic_compare_exchange_n(&stood_for[slot], &held, real, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    if (!held || held == real) return reinterpret_cast<void*>(kStandIns[slot]);
  }
  return reinterpret_cast<void*>(real);
}

}  // namespace

const OrtApiBase* OrtGetApiBase() {
  const void* const caller = __builtin_return_address(0);
  const GetBase real = EntryPointOfCaller(caller);
  // A program that refers to us weakly takes us for ORT, and must find it of no use.
  static constexpr OrtApiBase kNone = {[](unsigned) -> const void* { return nullptr; },
                                       [] { return "0.0.0"; }};
  if (!real) return &kNone;
  const bool is_ort_itself =
      LibraryAt(caller).dli_fbase == LibraryAt(reinterpret_cast<void*>(real)).dli_fbase;
  return is_ort_itself ? real() : Wrapped(real());
}

extern "C" [[gnu::used]] Dlsym ChooseDlsym(void*, const char* name) {
  // A sanitizer calls dlsym to set up its own strcmp, so that cannot be used here.
  const char* wanted = kEntryPoint;
  while (*wanted && *wanted == *name) ++wanted, ++name;
  return *wanted == *name ? FindEntryPoint : RealDlsym();
}

// What dlsym finds depends on who calls it. So ours jumps to the function that it has chosen, and
// leaves the caller's return address in place.
asm(".pushsection .text\n"
    ".globl dlsym\n"
    ".type dlsym, %function\n"
    ".p2align 4\n"
    "dlsym:\n"
#if defined(__x86_64__)
    "  endbr64\n"
    "  push %rdi\n"
    "  push %rsi\n"
    "  push %rsi\n"  // again, to align the stack
    "  call ChooseDlsym\n"
    "  pop %rsi\n"
    "  pop %rsi\n"
    "  pop %rdi\n"
    "  jmp *%rax\n"
#else
    "  hint 34\n"  // bti c
    "  stp x29, x30, [sp, -32]!\n"
    "  stp x0, x1, [sp, 16]\n"
    "  bl ChooseDlsym\n"
    "  mov x16, x0\n"
    "  ldp x0, x1, [sp, 16]\n"
    "  ldp x29, x30, [sp], 32\n"
    "  br x16\n"
#endif
    ".size dlsym, . - dlsym\n"
    ".popsection");
