"""A source by itself, with no prompt, step or sink."""

from stokehold.bulk.sources import Reading, Source, kind_named_by


def open_source(data, **reading):
    return Source(data, Reading(**kind_named_by(data) | reading))


def texts_of(batches, column="text"):
    """Each row's value, or the reason that it has none."""
    return [
        batch.cells.unreadable.get(index, value)
        for batch in batches
        for index, value in enumerate(batch.cells.values(column))
    ]


def read_alone(data, **reading):
    return texts_of(open_source(data, **reading).batches(["text"]))
