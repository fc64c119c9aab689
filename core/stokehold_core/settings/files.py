"""The `[files]` table of the fleet file: where OpenAI's Files and Batches are kept."""

from pydantic import PositiveFloat, PositiveInt

from stokehold_core.validation import Strict


class FileSettings(Strict):
    url: str | None = None  # a folder or fsspec URL that all gateways share; "files" in the data folder
    retention_days: PositiveFloat = 30
    max_file_bytes: PositiveInt = 256 * 2**20
    max_lines: PositiveInt = 100_000  # requests in one batch

    # For each tenant:
    quota_bytes: PositiveInt = 20 * 2**30
    max_files: PositiveInt = 10_000
    max_open_batches: PositiveInt = 1000
