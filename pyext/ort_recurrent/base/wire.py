"""Reads and writes protobuf's wire format, where `onnx` would cost too much time or memory."""

from collections.abc import Iterator

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def field(number: int, value: int | str | bytes) -> bytes:
    """Encode one field. A message is its fields, joined."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(data)) + data


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return the number and where it ends."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte <= 0x7F:
            return value, start + index + 1
    raise ValueError("a number is cut short")


def fields_in(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Yield each field's number, all its bytes and, if it has a length, its content.

    Raises ValueError if the message is damaged.
    """
    end = 0
    while end < len(message):
        start, content = end, None
        tag, end = _read_varint(message, start)
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            _, end = _read_varint(message, end)
        elif kind == _LENGTH_DELIMITED:
            length, end = _read_varint(message, end)
            content, end = message[end : end + length], end + length
        elif kind in _FIXED_SIZES:
            end += _FIXED_SIZES[kind]
        else:
            raise ValueError(f"field {number} is of an unknown kind")
        if end > len(message):
            raise ValueError(f"field {number} is cut short")
        yield number, message[start:end], content
