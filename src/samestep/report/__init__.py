"""`samestep report`: one HTML page from runs' folders. It needs no torch."""
