"""`run.shard`: weights, gradients and optimizer state, each spread over the processes."""
