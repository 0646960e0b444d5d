"""The `edge-uq` commands: parse, call, print."""
