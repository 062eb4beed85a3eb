"""Sums the lanes' gradients in one fixed order, and applies them."""
