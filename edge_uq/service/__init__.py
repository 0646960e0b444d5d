"""The HTTP service of `edge-uq serve`, and its one page."""
