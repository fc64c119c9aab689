"""The vLLM adapter. vLLM reads its environment on import, so `adapter` sets that and only then imports it."""
