"""What every layer shares and that needs no `onnx`: names, weight types, metadata, messages."""
