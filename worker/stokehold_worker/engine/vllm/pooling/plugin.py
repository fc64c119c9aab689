"""Stands between a request and an IO-processor plugin, which opens whatever it is told to."""

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import pybase64

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_worker.engine.vllm.access import Access

MAX_RASTER_VALUES = 2**28  # width times height times bands; a small file can unpack to any size
_DEFAULT_BANDS = [0, 1, 2, 3, 4, 5]
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]*://|file:)", re.IGNORECASE)
_PATH_KEY = re.compile(r"(^|_)(path|file|filename|dir|folder)s?$", re.IGNORECASE)


@asynccontextmanager
async def staged(data: Any, access: Access, model_config: Any) -> AsyncIterator[Any]:
    """A request's data in a form that names only allowed paths and files of our own."""
    if not isinstance(data, dict) or "data_format" not in data:
        yield _checked(data, access)
        return
    options = _checked({key: value for key, value in data.items() if key != "data"}, access)
    data = {"out_data_format": "b64_json"} | data | options
    if data["out_data_format"] == "path" and not data.get("out_path"):  # it would write to the home folder
        raise InvalidRequest('out_data_format "path" needs an out_path under the model\'s allow_paths')
    if data["data_format"] == "path" and (path := access.path(data.get("data"))).is_dir():
        yield data | {"data": str(path)}  # TerraMind takes a folder, with a file for each modality
        return
    image = await _image(data, access)
    with tempfile.NamedTemporaryFile(prefix="stokehold-", suffix=".tif") as file:
        await asyncio.to_thread(Path(file.name).write_bytes, image)
        if geospatial := getattr(model_config.hf_config, "pretrained_cfg", None):
            inputs = geospatial["input"]["data"]
            await asyncio.to_thread(_check_raster, file.name, data.get("indices") or _DEFAULT_BANDS, inputs)
        yield data | {"data": file.name, "data_format": "path"}


def forget(plugin: Any, request_id: str | None) -> None:
    """TerraTorch keeps a request's state until it succeeds, so a cancelled one's would stay for ever."""
    getattr(plugin, "requests_cache", {}).pop(request_id, None)


async def _image(data: dict[str, Any], access: Access) -> bytes:
    given = data.get("data")
    if not isinstance(given, str):
        raise InvalidRequest("data must be a path, a URL or base64 text")
    match data["data_format"]:
        case "path":
            return await access.read(given)
        case "url" if given[:5].lower() != "data:":
            return await access.fetch(given)
        case "url" | "b64_json":
            try:
                return pybase64.b64decode(given.rpartition(",")[2])
            except ValueError:
                raise InvalidRequest("data is not valid base64") from None
    raise InvalidRequest('data_format must be "path", "url" or "b64_json"')


def _check_raster(path: str, bands: Any, inputs: dict[str, Any]) -> None:
    """A tensor of the wrong shape would reach the model and end the engine."""
    import rasterio  # comes with TerraTorch

    try:
        # Left to guess, GDAL also opens formats that point at other files and URLs.
        with rasterio.open(path, driver="GTiff") as raster:
            count, values, crs = raster.count, raster.count * raster.width * raster.height, raster.crs
    except rasterio.RasterioIOError:
        raise InvalidRequest("the image is not a GeoTIFF") from None
    if values > MAX_RASTER_VALUES:
        raise InvalidRequest(f"the image has {values} values, over the limit of {MAX_RASTER_VALUES}")
    if not isinstance(bands, list) or not all(type(band) is int for band in bands):
        raise InvalidRequest("indices must be a list of band numbers")
    if "pixel_values" in inputs and len(bands) != (wanted := inputs["pixel_values"]["shape"][0]):
        raise InvalidRequest(f"the model takes {wanted} bands, and indices names {len(bands)}")
    if not all(0 <= band < count for band in bands):
        raise InvalidRequest(f"the image has {count} bands, too few for indices {bands}")
    if "location_coords" in inputs and crs is None:
        raise InvalidRequest("the image has no coordinate reference system, which this model needs")


def _checked(data: Any, access: Access, key: str = "") -> Any:
    """Of another plugin's data we know only what its keys and values look like."""
    if isinstance(data, dict):
        return {name: _checked(value, access, name) for name, value in data.items()}
    if isinstance(data, list):
        return [_checked(item, access, key) for item in data]
    if isinstance(data, str) and _URL.match(data):
        raise InvalidRequest('a URL for a plugin must come as {"data": URL, "data_format": "url"}')
    return str(access.path(data)) if isinstance(data, str) and _PATH_KEY.search(key) else data
