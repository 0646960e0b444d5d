"""FP16, INT8 and the gate that they must pass."""
