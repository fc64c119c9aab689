"""Notices a template that puts the question before the document, which the engine then computes anew."""

from stokehold.bulk.cells import Cells, fold
from stokehold.bulk.steps.model.prompts import Prompts

_MAX_DOCUMENTS = 20_000  # remembered, from the input's start
_MIN_CHARACTERS = 100  # of a document; a shorter one costs little
_MIN_SHARE = 0.1  # of the documents, so that a few duplicates raise no alarm


class QuestionOrder:
    """The document is the template's longest column. It is wasted if different texts come before it."""

    def __init__(self, prompts: Prompts) -> None:
        self._templates = prompts.questions or [prompts]
        self._columns = list({fold(name): name for name in prompts.named}.values())
        self._can_differ = len(self._templates) > 1 or len(self._columns) > 1
        self._document: str | None = None
        self._first_leads: dict[int, int] = {}  # hashes: of a document, and of the text before it
        self._wasted: set[int] = set()

    def look_at(self, cells: Cells) -> None:
        if not (self._can_differ and self._columns):
            return
        if self._document is None:
            self._document = max(self._columns, key=lambda name: sum(map(len, map(str, cells.values(name)))))
        texts = cells.values(self._document)
        for template in self._templates:
            for text, (lead, *rest) in zip(texts, template.frames(cells, self._document), strict=True):
                if rest and isinstance(text, str) and len(text) >= _MIN_CHARACTERS:
                    self._compare(hash(text), hash(lead))

    def _compare(self, document: int, lead: int) -> None:
        if len(self._first_leads) < _MAX_DOCUMENTS:
            self._first_leads.setdefault(document, lead)
        if self._first_leads.get(document, lead) != lead:
            self._wasted.add(document)

    def notes(self) -> list[str]:
        if len(self._wasted) <= _MIN_SHARE * len(self._first_leads):
            return []
        document = f"{{{self._document}}}"
        return [
            f"a template puts the question before the document, so {document} is computed again for each "
            f"question; put {document} first, and it is computed once"
        ]
