"""A bundle as a single ONNX file."""
