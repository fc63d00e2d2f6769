"""What every layer shares and that needs no `onnx`, such as the search for state."""
