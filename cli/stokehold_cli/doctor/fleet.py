"""Whether a fleet file's models can be placed, found and started here."""

from collections.abc import Iterator
from pathlib import Path

from stokehold_cli.doctor import Finding
from stokehold_core import extras
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.vllm.source import Source, locate
from stokehold_worker.engine.vllm.starting import arguments, environment
from stokehold_worker.supervisor.layout.gpus import Gpu
from stokehold_worker.supervisor.layout.placement import Placement, place

# With any of these, the weights take less of a GPU than their files do of a disk.
_SHRINKING_ARGUMENTS = {"quantization", "cpu_offload_gb", "dtype"}


def check_keys(fleet: Fleet) -> Iterator[Finding]:
    """A warning only, since the gateway may run on another machine."""
    if fleet.gateway.tenants and not extras.missing("gateway"):
        from stokehold_gateway.auth import Keys

        try:
            Keys(fleet.gateway)
        except InvalidRequest as error:
            yield Finding("warning", "gateway", f"it would not start here: {error}")


def check_models(models: list[ModelSettings], gpus: list[Gpu], *, has_vllm: bool) -> Iterator[Finding]:
    try:
        placements = place(models, gpus)
    except InvalidRequest as error:
        placements = []
        yield Finding("problem", "fleet", str(error))
    for model in models:
        replicas = [placement for placement in placements if placement.model.name == model.name]
        findings = list(_check_engine(model, replicas, has_vllm)) if model.backend != "fake" else []
        yield from findings
        if replicas and not findings:
            devices = dict.fromkeys(f"GPU {gpu.id}" for replica in replicas for gpu in replica.gpus)
            count = "1 replica" if len(replicas) == 1 else f"{len(replicas)} replicas"
            yield Finding("ok", f"models.{model.name}", f"{count} on {', '.join(devices) or 'the CPU'}")


def _check_engine(model: ModelSettings, replicas: list[Placement], has_vllm: bool) -> Iterator[Finding]:
    subject, source = f"models.{model.name}", Source()
    try:
        source = locate(model)
    except StartFailure as failure:
        yield Finding("problem", subject, str(failure))
    if model.backend != "vllm":
        if hint := extras.missing(model.backend):
            yield Finding("problem", subject, hint)
    elif has_vllm and model.engine:
        try:
            _parse_arguments(model, source)
        except StartFailure as failure:
            yield Finding("problem", subject, str(failure))
    if replicas and (excess := _too_large(model, replicas[0].gpus)):
        yield Finding("warning", subject, excess)


def _parse_arguments(model: ModelSettings, source: Source) -> None:
    environment.before_import(model.model_copy(update={"env": {}}), source)
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments.parse(make_arg_parser(FlexibleArgumentParser()), model.engine)


def _too_large(model: ModelSettings, gpus: tuple[Gpu, ...]) -> str | None:
    """Known only for a folder. A hub's weights are not asked for."""
    room = sum(gpu.memory for gpu in gpus)
    weights = sum(file.stat().st_size for file in Path(model.model).glob("model*.safetensors"))
    if not room or weights < room or _SHRINKING_ARGUMENTS & model.engine.keys():
        return None
    return (
        f"its weights take {weights / 2**30:.1f} GiB, and a replica's GPUs have {room / 2**30:.1f}: "
        "raise engine.tensor_parallel_size, or use a quantized model"
    )
