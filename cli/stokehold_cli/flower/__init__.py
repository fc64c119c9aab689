"""Flower, told the truth about the fleet and nothing about what users send it."""
