// A protobuf message that is being written. It refers to large data, and does not copy them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ort_recurrent::hosts {

class Message {
 public:
  // The bytes must outlive the message, and any that it is added to.
  static Message Over(std::string_view bytes);

  // Each adds a field.
  Message& Number(int field, int64_t value);
  Message& Float(int field, float value);
  Message& Text(int field, std::string_view text);
  Message& Nested(int field, const Message& inner);

  size_t size() const { return size_; }
  // Its bytes are these, in order.
  std::vector<std::string_view> Pieces() const;
  std::string Joined() const;

 private:
  struct Piece {
    std::string own;
    std::string_view borrowed;  // follows `own`
  };

  void Append(std::string_view bytes);
  void AppendVarint(uint64_t value);
  void AppendTag(int field, int wire_type) { AppendVarint(uint64_t(field << 3 | wire_type)); }

  std::vector<Piece> pieces_{1};  // the last borrows nothing
  size_t size_ = 0;
};

}  // namespace ort_recurrent::hosts
