"""Gives the simulated device to an interpreter from its start, as a driver gives a GPU."""

import simulation

simulation.install()
