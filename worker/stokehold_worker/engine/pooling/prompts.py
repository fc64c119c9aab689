"""A model's own prompts, such as `query`, from its sentence-transformers config."""

from typing import Any

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown

ROLES = {"search_query": "query", "search_document": "document"}  # as sentence-transformers names them
# What models call their prompt for each input type, where that is not the type's own name.
_OTHER_NAMES = {
    "search_query": ("query", "retrieval.query"),
    "search_document": ("document", "passage", "corpus", "retrieval.passage"),
}


class Prompts:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._by_name: dict[str, str | None] = settings.get("prompts") or {}
        self.default = self._by_name.get(settings.get("default_prompt_name") or "") or ""

    def named(self, name: str | None) -> str:
        """With no name it is the model's default prompt, and with an empty name it is empty."""
        if name and name not in self._by_name:
            listed = ", ".join(self._by_name) or "none"
            raise InvalidRequest(f"{unknown('prompt_name', name, self._by_name)} (this model has: {listed})")
        return self.default if name is None else self._by_name.get(name) or ""

    def for_use(self, input_type: str) -> str:
        """As in `encode_query` and `encode_document`, a text for search never gets the default prompt."""
        prompts = {name.lower(): prompt for name, prompt in self._by_name.items() if prompt}
        found = (prompts[name] for name in (input_type, *_OTHER_NAMES.get(input_type, ())) if name in prompts)
        return next(found, "" if input_type in ROLES else self.default)
