"""Which of the package's extras brings which module, so that an error can name the one to install."""

import shlex
import sys
from importlib.util import find_spec

from stokehold_core.jobs.errors import StokeholdError

_BULK = ("pyarrow", "fsspec", "filelock", "jiter", "jsonschema", "duckdb", "xxhash")
_WORKER = ("cryptography", "filelock", "pynvml", "prometheus_client", "psutil", "standardwebhooks", "uvloop")
MODULES = {
    "bulk": _BULK,
    "documents": (
        *("pypdfium2", "mammoth", "turbohtml", "anydoc", "lxml", "roman_numerals", "w3lib", "PIL"),
        *("python_calamine_plus", "xlfmt", "xlrd", "tokenizers"),
    ),
    "worker": _WORKER,
    "audio": ("av", "soundfile"),
    "gateway": (
        *("fastapi", "fastapi_offline", "starlette", "uvicorn", "python_multipart", *_BULK),
        *("prometheus_client", "standardwebhooks"),
    ),
    "flower": ("flower", "tornado"),
    "testing": (*_WORKER, "fakeredis", "lupa"),
    "vllm": ("vllm",),
    "sentence-transformers": ("sentence_transformers", "huggingface_hub"),
}


class MissingExtra(StokeholdError, ModuleNotFoundError):
    """A module that one of the package's extras brings is not installed."""


def missing(extra: str, *, part_of: str | None = None) -> str | None:
    """What to tell the user if `extra` is not installed. `part_of` is a larger extra to recommend instead."""
    for module in MODULES[extra]:
        if not find_spec(module):
            return _hint(module, part_of or extra)
    return None


def require(extra: str, *, part_of: str | None = None) -> None:
    if hint := missing(extra, part_of=part_of):
        raise MissingExtra(hint)


def require_modules(*modules: str) -> None:
    """For work that needs only a part of an extra."""
    for module in modules:
        if not find_spec(module):
            raise MissingExtra(hint_for(module))


def hint_for(module: str) -> str | None:
    top = module.partition(".")[0]
    return next((_hint(top, extra) for extra, modules in MODULES.items() if top in modules), None)


def _hint(module: str, extra: str) -> str:
    # In this very environment, the installed Stokehold satisfies the name, so no index is asked for it.
    python = shlex.quote(sys.executable)
    install = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f"{module} is missing: install Stokehold with its {extra} extra: {install} 'stokehold[{extra}]'"
