"""What every other package builds on: errors, devices, memory limits, seeds, saved state and the base classes."""
