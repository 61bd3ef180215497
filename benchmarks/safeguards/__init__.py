"""The ablation of the heuristics."""
