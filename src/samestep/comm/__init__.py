"""Processes and devices: how they find each other, and how bytes get from one to another.

Nothing here adds, so nothing here can change a result.
"""
