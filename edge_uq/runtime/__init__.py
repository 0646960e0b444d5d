"""Opening a back end and drawing samples on it."""
