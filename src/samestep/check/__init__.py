"""`samestep check`: runs the first steps of a script in several ways, and compares the bits."""
