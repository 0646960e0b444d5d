"""The shipped model: see MODEL_CARD.md."""
