"""Rows that depend on each other, through their groups or through correlated noise. The algebra is numpy's."""
