"""From samples to a verdict, on arrays."""
