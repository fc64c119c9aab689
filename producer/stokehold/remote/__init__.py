"""The way to a fleet through a gateway."""
