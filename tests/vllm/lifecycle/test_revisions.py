"""A revision names all that decides a model's answers, and nothing else."""

import fsspec
import pytest

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.source import DECIDING_ARGUMENTS, fingerprint, locate
from tests.s3 import s3, s3_server  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_bytes(b"weights")
    return tmp_path / "model"


def revision(model, **engine):
    return locate(ModelSettings(name="m", model=str(model), engine=engine)).revision


def test_each_setting_that_changes_answers_gives_a_revision_of_its_own(folder):
    settings = [
        {},
        {"pooler_config": {"pooling_type": "CLS"}},
        {"pooler_config": {"pooling_type": "MEAN"}},
        {"hf_overrides": {"rope_theta": 1e6}},
        {"quantization": "fp8"},
        {"dtype": "bfloat16"},
        {"chat_template": "{{ messages }}" * 100},
        {"load_format": "dummy"},
    ]
    assert len({revision(folder, **engine) for engine in settings}) == len(settings)


def test_other_settings_leave_the_revision_that_stored_outputs_hold(folder):
    engine = {"max_model_len": 99, "gpu_memory_utilization": 0.5, "dtype": "auto", "hf_overrides": {}}
    assert revision(folder, **engine) == fingerprint(folder) == "4ad54ddeefc8802c"


def test_a_template_counts_by_its_text_and_a_table_in_any_order(folder, tmp_path):
    def with_template(name, text):
        (tmp_path / name).write_text(text)
        return revision(folder, chat_template=str(tmp_path / name))

    assert (
        with_template("a.jinja", "one") == with_template("b.jinja", "one") != with_template("a.jinja", "two")
    )
    assert revision(folder, hf_overrides={"a": 1, "b": 2}) == revision(
        folder, hf_overrides='{"b": 2, "a": 1}'
    )


def test_a_folder_that_happens_to_be_named_as_a_setting_does_not_count(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = revision(folder, convert="embed")
    (tmp_path / "embed").mkdir()
    (tmp_path / "embed/part-0.parquet").write_bytes(b"a run's output")
    assert revision(folder, convert="embed") == before


def test_new_weights_at_a_buckets_url_are_another_revision(s3):  # noqa: F811
    def uploaded(place, weights):
        fsspec.filesystem("s3").pipe(f"{s3}/{place}/model.safetensors", weights)
        return revision(f"{s3}/{place}")

    assert uploaded("here", b"one") == uploaded("there", b"one") != uploaded("here", b"two")


@pytest.mark.vllm
def test_vllm_has_every_deciding_argument():
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    known = {action.dest for action in make_arg_parser(FlexibleArgumentParser())._actions}
    assert set(DECIDING_ARGUMENTS) - known == set()
