"""Where this process stands among the others, its device, and the group that joins them."""
