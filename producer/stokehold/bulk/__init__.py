"""Whole datasets through the fleet. Only `options` and `summary` may be imported without Arrow.

    options ─▶ build ─▶  source ─▶ step ─▶ step ─▶ sink

`launch` finds the models, and `run` shows the cycle.
"""
