"""Saved states, the files that hold them, and the pickles of earlier releases."""
