"""Running models: the op library, the cache, sessions and streams. It imports `onnx` late."""
