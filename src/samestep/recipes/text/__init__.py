"""A byte-level language model with memory, over one long text."""
