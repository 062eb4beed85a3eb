"""Frameworks that have their own loop, run on lanes. `front` is what they have in common."""
