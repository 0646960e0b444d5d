"""Camera streams."""
