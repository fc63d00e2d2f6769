#include "hosts/message.h"

namespace ort_recurrent::hosts {
namespace {

enum WireType { kVarint = 0, kLengthDelimited = 2, kFixed32 = 5 };

}  // namespace

Message Message::Over(std::string_view bytes) {
  Message message;
  message.pieces_ = {{"", bytes}, {}};
  message.size_ = bytes.size();
  return message;
}

void Message::Append(std::string_view bytes) {
  pieces_.back().own += bytes;
  size_ += bytes.size();
}

void Message::AppendVarint(uint64_t value) {
  do {
    const char byte = char((value & 0x7F) | (value > 0x7F ? 0x80 : 0));
    Append({&byte, 1});
  } while (value >>= 7);
}

Message& Message::Number(int field, int64_t value) {
  AppendTag(field, kVarint);
  AppendVarint(uint64_t(value));
  return *this;
}

Message& Message::Float(int field, float value) {
  AppendTag(field, kFixed32);
  Append({reinterpret_cast<const char*>(&value), sizeof value});
  return *this;
}

Message& Message::Text(int field, std::string_view text) {
  AppendTag(field, kLengthDelimited);
  AppendVarint(text.size());
  Append(text);
  return *this;
}

Message& Message::Nested(int field, const Message& inner) {
  AppendTag(field, kLengthDelimited);
  AppendVarint(inner.size_);
  for (const Piece& piece : inner.pieces_) {
    Append(piece.own);
    if (piece.borrowed.empty()) continue;
    pieces_.back().borrowed = piece.borrowed;
    size_ += piece.borrowed.size();
    pieces_.emplace_back();
  }
  return *this;
}

std::vector<std::string_view> Message::Pieces() const {
  std::vector<std::string_view> views;
  for (const Piece& piece : pieces_) views.insert(views.end(), {piece.own, piece.borrowed});
  std::erase(views, std::string_view());
  return views;
}

std::string Message::Joined() const {
  std::string bytes;
  for (const std::string_view piece : Pieces()) bytes += piece;
  return bytes;
}

}  // namespace ort_recurrent::hosts
