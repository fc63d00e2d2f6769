"""The body of a TensorIterator: its stored form, and compiling ONNX nodes into it."""
