"""Real vLLM workers on one Redis. Each starts when a test first asks for it, and stays warm."""

import threading
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from stokehold import Client
from stokehold.local import LocalSupervisor, survey
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_gateway.local import LocalGateway
from tests.vllm import tiny_models

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
RANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
PATIENCE = 300  # seconds for a job on a slow, loaded CPU


@dataclass
class Warm:
    """A model with a ready worker. Its methods submit a job and return the result."""

    name: str
    source: str
    redis_url: str
    client: Client
    supervisor: LocalSupervisor

    def generate(self, *args, **kwargs):
        return self.client.generate(self.name, *args, **kwargs).result(PATIENCE)

    def stream(self, *args, **kwargs):
        """The job's events and its result."""
        job = self.client.generate(self.name, *args, stream=True, **kwargs)
        return list(job.stream(timeout=PATIENCE)), job.result(PATIENCE)

    def embed(self, *args, **kwargs):
        return self.client.embed(self.name, *args, **kwargs).result(PATIENCE)

    def pool(self, *args, **kwargs):
        return self.client.pool(self.name, *args, **kwargs).result(PATIENCE)

    def worker(self):
        [worker] = survey(self.redis_url)[self.name].workers
        return worker


@pytest.fixture(scope="session")
def fleet_redis(tmp_path_factory):
    with EmbeddedRedis(tmp_path_factory.mktemp("redis"), settings={"appendfsync": "no"}) as server:
        yield server


@pytest.fixture(scope="session")
def warm(fleet_redis, tmp_path_factory):
    """`with warm(name, **table)` serves a model on the CPU, and frees its gigabytes afterwards."""
    with Client(fleet_redis.url) as client:

        @contextmanager
        def warm(name, **table):
            fleet = {"models": {name: {"gpus": [], "drain_seconds": 0, "hang_seconds": PATIENCE} | table}}
            with LocalSupervisor(fleet_redis.url, fleet, tmp_path_factory.mktemp(name)) as supervisor:
                yield Warm(name, table["model"], fleet_redis.url, client, supervisor.wait_until_ready())

        yield warm


@pytest.fixture(scope="session")
def chat(warm, tmp_path_factory):
    """SmolLM2 with tools, and a LoRA adapter named "noise"."""
    with warm(
        "chat",
        model=CHAT,
        aliases=["gpt-4o-mini"],
        slots=64,
        loras={"noise": tiny_models.lora(tmp_path_factory.mktemp("lora"), CHAT)},
        allow_extra=["user", "repetition_detection", "cache_salt", "request_id"],
        engine={
            "max_model_len": 1024,
            "max_num_seqs": 16,
            "max_num_batched_tokens": 256,
            "lora_target_modules": ["o_proj"],
            "tool_call_parser": "hermes",
            # As a Triton model.json has them:
            "enable_auto_tool_choice": "true",
            "disable_log_requests": True,
        },
    ) as model:
        yield model


@pytest.fixture(scope="session")
def mini(warm):
    """MiniLM, told that it may shorten its vectors."""
    engine = {"max_num_seqs": 32, "hf_overrides": {"is_matryoshka": True}}
    with warm("mini", model=MINI, engine=engine) as model:
        yield model


@pytest.fixture(scope="session")
def rank(warm):
    with warm("rank", model=RANK, engine={"max_num_seqs": 32}) as model:
        yield model


@pytest.fixture(scope="session")
def library_mini(warm):
    with warm("library-mini", model=MINI, backend="sentence-transformers") as model:
        yield model


@pytest.fixture(scope="session")
def library_rank(warm):
    with warm("library-rank", model=RANK, backend="sentence-transformers") as model:
        yield model


@pytest.fixture(scope="module")
def whisper(warm):
    with warm("whisper", model=WHISPER, engine={"max_num_seqs": 4}) as model:
        yield model


@pytest.fixture(scope="session")
def gateway_url(fleet_redis, tmp_path_factory):
    """A gateway whose fleet file is empty. It serves each model once that model's worker registers it."""
    with LocalGateway(fleet_redis.url, {"models": {}}, tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway.wait_until_ready().url


@pytest.fixture(scope="session")
def prithvi(warm, site, tmp_path_factory):
    """The example fleet file's model, on random weights. It may open what `site` lists."""
    example = Path(__file__).parents[2] / "examples" / "prithvi.toml"
    engine = tomllib.loads(example.read_text())["models"]["prithvi"]["engine"]
    engine |= {"load_format": "dummy", "skip_mm_profiling": True}
    engine |= dict.fromkeys(("max_model_len", "max_num_batched_tokens", "max_num_seqs"), 4)
    folder = tiny_models.prithvi(tmp_path_factory.mktemp("prithvi"))
    with warm("prithvi", model=str(folder), engine=engine, **site.allowances) as model:
        yield model


class Site:
    """A web server over a folder. Only `listed`, on disk and at `url`, is on a model's allow-lists."""

    def __init__(self, root):
        self.listed, self.unlisted = root / "listed", root / "listed-not"
        self.listed.mkdir()
        self.unlisted.mkdir()
        self.requested, self.posted = [], []
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Pages, self, directory=root))
        self.origin = f"http://127.0.0.1:{self.server.server_port}"
        self.url = f"{self.origin}/listed"
        self.allowances = {"allow_urls": [self.url], "allow_paths": [str(self.listed)]}


class _Pages(SimpleHTTPRequestHandler):
    def __init__(self, site, *args, **kwargs):
        self.site = site
        super().__init__(*args, **kwargs)

    def do_GET(self):
        self.site.requested.append(self.path)
        if not self.path.startswith("/listed/moved/"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.replace("/listed/moved/", "/listed-not/"))
        return self.end_headers()

    def do_POST(self):
        self.site.posted.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    threading.Thread(target=site.server.serve_forever, daemon=True).start()
    yield site
    site.server.shutdown()
    site.server.server_close()
