"""The structures."""
