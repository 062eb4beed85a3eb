"""A network whose ReLU sums across lanes."""
