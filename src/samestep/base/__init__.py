"""What every layer uses: errors, seeds, the tree, the codec, and what is private to torch."""
