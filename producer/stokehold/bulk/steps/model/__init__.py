"""The steps that ask models: `prompts` words a row, `question` is one step, and `step` sends them."""
