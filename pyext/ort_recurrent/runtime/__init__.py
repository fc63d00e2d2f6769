"""Running models: the op library, sessions and streams. Importing it needs no `onnx`."""
