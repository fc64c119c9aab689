"""How a step's rows reach the fleet.

`planner` brings together the rows whose prompts start alike, so that an engine computes each prefix once.
`cutting` makes tasks of them, and `sender` keeps a `window` of those in flight, through `dispatch`.
"""
