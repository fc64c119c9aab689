"""Runs engines and feeds them from the queue. Private."""
