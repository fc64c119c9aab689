"""Published models, changed and saved again by sentence-transformers, as a user's fine-tune is."""

import json

from tests.vllm.conftest import MINI, RANK

PROMPTS = {"query": "query: ", "document": "passage: ", "topic": "What is this text about? "}


def embedder(folder, pooling="mean", after=("Normalize",), include_prompt=True, **settings):
    """MiniLM. `after` names the modules that follow its pooling."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    steps = [SentenceTransformer(MINI, device="cpu")[0], modules.Pooling(384, pooling, include_prompt)]
    width = steps[1].get_embedding_dimension()
    for name in after:
        sizes = {"Dense": (width, 128), "LayerNorm": (width,), "Normalize": ()}[name]
        steps.append(getattr(modules, name)(*sizes))
        width = sizes[-1] if sizes else width
    return saved(SentenceTransformer(modules=steps, device="cpu", **settings), folder)


def reranker(folder, **settings):
    from sentence_transformers import CrossEncoder

    return saved(CrossEncoder(RANK, device="cpu", **settings), folder)


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return str(folder)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
