// A node's attributes, whoever holds them, read with their types checked.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"

namespace ort_recurrent {

using Ints = std::vector<int64_t>;
using Floats = std::vector<float>;
using Strings = std::vector<std::string>;
using Attribute = std::variant<int64_t, float, std::string, Ints, Floats, Strings>;

// The version of the ops' attributes and of iterator programs that this library writes and reads.
inline constexpr int64_t kFormatVersion = 3;

class Attributes {
 public:
  using Lookup = std::function<std::optional<Attribute>(const std::string& name)>;

  explicit Attributes(Lookup lookup, size_t depth = 0)
      : lookup_(std::move(lookup)), depth_(depth) {}

  bool Has(const std::string& name) const { return lookup_(name).has_value(); }

  template <class T>
  std::optional<T> Find(const std::string& name) const {
    static constexpr const char* kKinds[] = {"an integer",       "a float",
                                             "a string",         "a list of integers",
                                             "a list of floats", "a list of strings"};
    std::optional<Attribute> value = lookup_(name);
    if (!value) return std::nullopt;
    if (T* typed = std::get_if<T>(&*value)) return std::move(*typed);
    // Hosts cannot tell the type of an empty list.
    const Attribute expected{T{}};
    if (expected.index() > 2 && value->index() > 2 && std::visit(IsEmpty(), *value)) return T{};
    Fail("attribute ", name, " must be ", kKinds[expected.index()], ", but is ",
         kKinds[value->index()]);
  }

  template <class T>
  T Get(const std::string& name, T fallback = {}) const {
    return Find<T>(name).value_or(std::move(fallback));
  }

  // Those whose names start with `prefix`, without it. Must not outlive this object.
  Attributes Within(std::string prefix) const {
    return Attributes([this, prefix](const std::string& name) { return lookup_(prefix + name); },
                      depth_ + 1);
  }
  // How many prefixes there are.
  size_t depth() const { return depth_; }

  void CheckFormatVersion() const {
    const int64_t version = Get("format_version", kFormatVersion);
    if (version > kFormatVersion) {
      Fail("it has format_version ", version, ", and this library reads up to ", kFormatVersion,
           ": upgrade ort-recurrent");
    }
    if (version < 1) Fail("attribute format_version must be positive, but is ", version);
  }

 private:
  struct IsEmpty {
    template <class T>
    bool operator()(const T& value) const {
      return value == T{};
    }
  };

  Lookup lookup_;
  size_t depth_;
};

}  // namespace ort_recurrent
