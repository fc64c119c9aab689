"""TerraTorch's real plugin and Prithvi's real architecture, on random weights."""

import base64
import json
from pathlib import Path

import pytest

from stokehold import InvalidRequest
from tests.bulk.files import records
from tests.bulk.reading import save
from tests.manual import examples, run_python
from tests.vllm.tiny_models import geotiff

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def scene(site):
    geotiff(site.unlisted / "scene.tif")
    return geotiff(site.listed / "scene.tif")


def assert_masks(mask, scene):
    import rasterio

    with rasterio.MemoryFile(mask) as file, file.open() as ours, rasterio.open(scene) as theirs:
        assert (ours.shape, ours.crs, ours.transform) == (theirs.shape, theirs.crs, theirs.transform)
        assert (ours.count, ours.dtypes) == (1, ("uint8",))
        assert set(ours.read().flat) <= {0, 255}


def test_a_geotiff_gives_the_same_georeferenced_mask_however_it_arrives(prithvi, site, scene):
    ways = {
        "path": str(scene),
        "url": f"{site.url}/scene.tif",
        "b64_json": base64.b64encode(scene.read_bytes()).decode(),
    }
    [mask] = {prithvi.pool({"data": data, "data_format": way}).data["data"] for way, data in ways.items()}
    assert_masks(base64.b64decode(mask), scene)


def test_the_manuals_example_picks_its_bands_from_a_full_scene(prithvi, site):
    scene = geotiff(site.listed / "india.tif", bands=13)
    [code] = examples("docs/models.md", "python", {"/data/scenes/india.tif": scene})
    assert_masks(run_python(code, client=prithvi.client)["mask"], scene)


def test_a_mask_can_be_written_to_a_listed_folder(prithvi, site, scene):
    request = {
        "data": str(scene),
        "data_format": "path",
        "out_data_format": "path",
        "out_path": str(site.listed),
    }
    written = Path(prithvi.pool(request).data["data"])
    assert written.parent == site.listed
    assert_masks(written.read_bytes(), scene)


def test_nothing_unlisted_is_read_or_written(prithvi, site, scene):
    # GDAL's own format for a raster that is made of other files.
    pointer = site.listed / "pointer.tif"
    pointer.write_text(
        '<VRTDataset rasterXSize="400" rasterYSize="200"><VRTRasterBand dataType="Int16" band="1">'
        f"<SimpleSource><SourceFilename>{site.unlisted}/scene.tif</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    for request, cause in [
        ({"data": str(site.unlisted / "scene.tif")}, "allow_paths"),
        ({"data": f"{site.origin}/listed-not/scene.tif", "data_format": "url"}, "allow_urls"),
        ({"data": (site.unlisted / "scene.tif").as_uri(), "data_format": "url"}, "allow_urls"),
        ({"data": f"{site.url}/moved/scene.tif", "data_format": "url"}, "redirects are not followed"),
        ({"data": str(pointer), "indices": [0] * 6}, "not a GeoTIFF"),
        ({"out_data_format": "path", "out_path": str(site.unlisted)}, "allow_paths"),
        ({"out_data_format": "path"}, "needs an out_path"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            prithvi.pool({"data": str(scene), "data_format": "path"} | request)
    assert "/listed-not/scene.tif" not in site.requested
    assert not list(site.unlisted.glob("*.tiff"))


def test_a_scene_that_the_model_cannot_take_is_refused_and_the_engine_lives(prithvi, site, scene):
    for request, cause in [
        ({"data": str(site.listed / "missing.tif")}, "not a file"),
        ({"data": str(geotiff(site.listed / "rgb.tif", bands=3))}, "has 3 bands"),
        ({"data": str(geotiff(site.listed / "nowhere.tif", crs=None))}, "coordinate reference system"),
        ({"indices": [0, 1, 2, 3, 4]}, "takes 6 bands"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            prithvi.pool({"data": str(scene), "data_format": "path"} | request)
    with pytest.raises(InvalidRequest):
        prithvi.pool("some text")
    assert prithvi.pool({"data": str(scene), "data_format": "path"}).task == "plugin"
    assert prithvi.worker().restarts == 0


def test_a_run_gives_a_mask_for_each_geotiff_of_a_folder(prithvi, scene, tmp_path):
    save(tmp_path / "in" / "a.tif", scene.read_bytes())
    save(tmp_path / "in" / "b.tif", "not a scene")
    prithvi.client.run(tmp_path / "in", tmp_path / "out", model=prithvi.name, task="plugin", images=True)
    whole, broken = records(tmp_path / "out")
    assert_masks(base64.b64decode(json.loads(whole["data"])["data"]), scene)
    assert "GeoTIFF" in broken["error"]
