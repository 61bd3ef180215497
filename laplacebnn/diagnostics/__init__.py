"""Signs that a fit may mislead, each with its warning."""
