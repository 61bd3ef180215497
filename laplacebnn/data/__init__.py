"""The user's rows: converting them to tensors, batching them, and summing over them."""
