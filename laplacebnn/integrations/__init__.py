"""Bridges to other libraries. Each module needs an extra, and is imported on first use."""
