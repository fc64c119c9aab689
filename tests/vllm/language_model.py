"""What transformers makes of a language model. It shares no code with the worker."""

import pytest


class Reference:
    def __init__(self, model):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)

    def ids_of(self, input, **template_options):
        if isinstance(input, str):
            return self.tokenizer.encode(input)
        options = {"add_generation_prompt": True, "tokenize": False} | template_options
        return self.plain_ids(self.tokenizer.apply_chat_template(input, **options))

    def plain_ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def logprobs(self, ids):
        """Of the token that follows each."""
        import torch

        return self.network(torch.tensor([ids])).logits[0].log_softmax(-1)

    def greedy(self, ids, count):
        import torch

        written = self.network.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)
        return written[0, len(ids) :].tolist()

    def label_masses(self, prompt, labels):
        """The probability that the model writes each label next."""
        spaces = [""] if self.tokenizer.decode(prompt)[-1].isspace() else ["", " "]
        owners = {}
        for label in labels:
            capital = label[0].upper() + label[1:]
            for spelling in [label] if capital in labels else [label, capital]:
                owners |= {tuple(self.plain_ids(space + spelling)): label for space in spaces}
        steps = {
            start: self.logprobs([*prompt, *start])[len(prompt) - 1 :]
            for start in {ids[:-1] for ids in owners}
        }
        masses = dict.fromkeys(labels, 0.0)
        for ids, label in owners.items():
            probability = steps[ids[:-1]][range(len(ids)), ids].double().sum().exp().item()
            masses[label] += probability
            if shorter := [ids[:size] for size in range(len(ids)) if ids[:size] in owners]:
                masses[owners[shorter[-1]]] -= probability
        return masses


def assert_same_choice(result, masses):
    """Relative tolerances, so that an unlikely label is checked too."""
    coverage = sum(masses.values())
    assert result.text == result.label == max(masses, key=masses.get)
    assert result.coverage == pytest.approx(coverage, rel=1e-3, abs=0)
    assert list(result.probs) == list(masses)
    shares = {label: mass / coverage for label, mass in masses.items()}
    assert result.probs == pytest.approx(shares, rel=1e-3, abs=0)
