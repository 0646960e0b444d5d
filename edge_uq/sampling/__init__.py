"""What each sample is, and when to stop drawing them."""
