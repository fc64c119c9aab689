"""Which batches replay a CUDA graph, and that padding changes no output. CUDA is simulated."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")
cuda = pytest.importorskip("stokehold_worker.engine.vllm.packed.cuda")
sample_batch = cuda.sample_batch

GIB = 2**30


class Gpu:
    """Stands in for `torch.cuda` and for the model. A token's state is the sum of the ids of its input."""

    def __init__(self, free_bytes):
        self.replayed = []
        self.is_graph_wrong = False
        self._capturing = None
        self.mem_get_info = lambda: (free_bytes, 80 * GIB)
        self.graph_pool_handle = self.Stream = self.synchronize = lambda: None
        self.stream, self.CUDAGraph = contextlib.nullcontext, SimpleNamespace

    def Event(self, enable_timing):
        return SimpleNamespace(record=lambda: None, synchronize=lambda: None, elapsed_time=lambda _: 1)

    @contextlib.contextmanager
    def graph(self, graph, *_, **__):
        self._capturing = graph
        yield
        self._capturing = None

    def hidden_states(self, flat, tokens, longest):
        hidden = torch.empty(tokens)

        def compute():
            for start, end in itertools.pairwise(flat[3 * tokens :].tolist()):
                assert end - start <= longest
                hidden[start:end] = flat[start:end].sum()

        def replay():
            self.replayed.append(tokens)
            compute()
            hidden.mul_(2 if self.is_graph_wrong else 1)

        compute()
        if self._capturing:
            self._capturing.replay = replay
        return hidden

    def pool(self, hidden, batch):
        return hidden[batch.lengths.cumsum() - 1]


@pytest.fixture
def load(monkeypatch):
    def load(max_tokens=65_536, hidden_size=768, free_bytes=40 * GIB, is_graph_wrong=False):
        gpu = Gpu(free_bytes)
        gpu.is_graph_wrong = is_graph_wrong
        monkeypatch.setattr(cuda, "torch", SimpleNamespace(cuda=gpu, from_numpy=torch.from_numpy))
        monkeypatch.setattr(cuda, "_pinned", torch.from_numpy)
        runner = cuda.CudaRunner(gpu, "cpu")
        return gpu, runner, runner.use_graphs(max_tokens, hidden_size, tolerance=1e-3)

    return load


def test_a_batch_replays_a_graph_only_if_it_needs_little_padding_and_has_no_long_input(load):
    gpu, runner, _ = load()
    assert set(gpu.replayed) == {32, 128, 256, 512, 1024} | {n for n in cuda.GPU_PACE.sizes if n <= 32_768}
    for lengths, graphs in [
        ([7], [32]),
        ([1] * 5, [128]),
        ([900] * 36, [32_768]),
        ([32] * 1024, [32_768]),
        ([2048] * 15, [32_768]),
        ([900] * 30, []),
        ([2049, 1000], []),
    ]:
        gpu.replayed.clear()
        runner.start(batch := sample_batch(lengths))
        sums = [ids.sum() for ids in np.split(batch.ids, batch.lengths.cumsum()[:-1])]
        assert np.frombuffer(runner.collect().outputs, np.float32).tolist() == sums
        assert gpu.replayed == graphs


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"hidden_size": 384}, "CUDA graphs up to 65536 tokens"),
        ({"max_tokens": 43_690}, "CUDA graphs up to 43690 tokens"),
        ({"hidden_size": 4096}, "CUDA graphs up to 8192 tokens"),
        ({"max_tokens": 300}, "CUDA graphs up to 300 tokens"),
        ({"free_bytes": 2 * GIB}, "CUDA graphs up to 2048 tokens"),
        ({"is_graph_wrong": True}, "no CUDA graphs (they move outputs by 1 of their length)"),
    ],
)
def test_graphs_stay_within_memory_and_must_give_the_plain_outputs(load, facts, said):
    assert load(**facts)[2] == said
