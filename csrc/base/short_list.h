// A vector that holds a few entries in itself. A planner makes thousands of lists with one entry
// for each axis, and would otherwise spend half of its time on the heap.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <new>
#include <type_traits>

namespace ort_recurrent {

template <class T, size_t kInside>
class ShortList {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using value_type = T;

  ShortList() {}
  explicit ShortList(size_t count, const T& value = {}) { resize(count, value); }
  ShortList(std::initializer_list<T> values) : ShortList(values.begin(), values.end()) {}
  template <std::input_iterator Iterator>
  ShortList(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }
  ShortList(const ShortList& other) { Assign(other); }
  ShortList& operator=(const ShortList& other) {
    Assign(other);
    return *this;
  }
  ~ShortList() { Free(); }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  const T* begin() const { return data_; }
  T* end() { return data_ + size_; }
  const T* end() const { return data_ + size_; }
  auto rbegin() const { return std::reverse_iterator(end()); }
  auto rend() const { return std::reverse_iterator(begin()); }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  void push_back(T value) { insert(end(), value); }
  void insert(const T* place, T value) {
    const ptrdiff_t index = place - data_;
    Reserve(size_ + 1);
    for (T* entry = end(); entry != data_ + index; --entry) *entry = entry[-1];
    data_[index] = value;
    ++size_;
  }
  void erase(const T* place) {
    for (T* entry = data_ + (place - data_); entry + 1 != end(); ++entry) *entry = entry[1];
    --size_;
  }
  void resize(size_t count, T value = {}) {
    Reserve(count);
    for (size_t i = size_; i < count; ++i) data_[i] = value;
    size_ = count;
  }
  // Removes every entry that equals the value.
  void remove(T value) { size_ = size_t(std::remove(begin(), end(), value) - data_); }

  bool operator==(const ShortList& other) const { return std::ranges::equal(*this, other); }

 private:
  void Assign(const ShortList& other) {
    Reserve(other.size_);
    size_ = other.size_;
    for (size_t i = 0; i < size_; ++i) data_[i] = other.data_[i];
  }

  void Reserve(size_t count) {
    if (count <= capacity_) return;
    T* const larger = static_cast<T*>(::operator new(2 * count * sizeof(T)));
    std::copy_n(data_, size_, larger);
    Free();
    data_ = larger;
    capacity_ = 2 * count;
  }

  void Free() {
    if (capacity_ > kInside) ::operator delete(data_);
  }

  T* data_ = inside_;
  size_t size_ = 0, capacity_ = kInside;
  union {
    T inside_[kInside];  // not initialised
  };
};

}  // namespace ort_recurrent
