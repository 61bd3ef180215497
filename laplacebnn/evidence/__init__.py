"""Choosing hyperparameters by the evidence."""
