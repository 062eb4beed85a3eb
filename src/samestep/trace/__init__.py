"""The hashes that each step leaves, and what a resume, `diff` and `replay` conclude from them."""
