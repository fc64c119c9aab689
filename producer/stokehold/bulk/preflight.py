"""Refuses a run before its model is loaded, for the faults that show without one. It writes nothing."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from stokehold.bulk.options import PARAMS, RunOptions
from stokehold.bulk.places import Place
from stokehold.bulk.read.inputs import Input
from stokehold.bulk.workload import FILE_ROW_BYTES, workload
from stokehold.bulk.write.output import Output
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.settings.model import Workload
from stokehold_core.store.records import Registration

T = TypeVar("T")


def check_run(
    data: Any, place: Any, options: RunOptions, models: Mapping[str, Registration]
) -> Workload | None:
    """Gives the size of the run, if that can be told."""
    output = Output(place if isinstance(place, Place) else Place.at(place), locked=True)
    if not isinstance(data, str | os.PathLike | Sequence | pa.Table):
        return None  # it may be that it can be read only once
    earlier = earlier_settings(output, options)
    if earlier.get("model") == options.model and not options.task:
        task = earlier.get("task")
        options = options.model_copy(update={"task": task if task in PARAMS else None})

    def check(options: RunOptions) -> Workload | None:
        if options.leaves_chat_open:
            options = options.model_copy(update={"chat_by_default": bool(earlier.get("chat"))})
        input = Input(data, output, options, models)
        output.check(input.layout, input.origin, options)
        return _workload(input, options)

    return check_any_task(options, check)


def _workload(input: Input, options: RunOptions) -> Workload | None:
    params = GenerateParams.join(*options.params).given() if options.task == "generate" else {}
    if options.reads_whole_files:
        return workload(
            input.total or len(input.origin.files), FILE_ROW_BYTES, params, chooses=bool(options.labels)
        )
    if not input.can_be_read_again:
        return None
    input._checks_chunks = False
    first = next(input.left_to_do(), None)
    rows, size = input.total or 0, first.sizes.mean() if first else 0
    return workload(rows, size, params, chooses=bool(options.labels))


def earlier_settings(output: Output, options: RunOptions) -> dict[str, Any]:
    """Those that the output began with, if this run is to go on with it."""
    earlier = output.checkpoint.load() if output.was_begun() and not options.overwrite else None
    return earlier.settings if earlier else {}


def check_any_task(options: RunOptions, check: Callable[[RunOptions], T]) -> T:
    """Where the task is to follow from the model, a run is refused only if every task would refuse it."""
    if options.task or not options.model:
        return check(options)
    refusals = []
    for task in [task for task in PARAMS if _takes_the_params(task, options)] or PARAMS:
        try:
            return check(options.model_copy(update={"task": task}))
        except InvalidRequest as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _takes_the_params(task: Any, options: RunOptions) -> bool:
    try:
        PARAMS[task].join(*options.params)
    except InvalidRequest:
        return False
    return True
