"""Shows a run while it trains, and records what `samestep report` draws. Nothing here is waited
for by another process, and nothing changes what is trained."""
