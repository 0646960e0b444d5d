"""Making and checking ONNX graphs."""
