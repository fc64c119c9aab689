"""What pruning saves with many labels, and how far it moves their probabilities. It needs real weights.

It counts tokens and times nothing, so a CPU will do. The tickets and their topics are model-written.
"""

import argparse
import asyncio
from unittest import mock

import numpy as np

from benchmarks.support.common import Report
from stokehold_core.jobs.params import GenerateParams
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import Context

THINGS = [
    "card", "transfer", "refund", "invoice", "password", "parcel", "subscription", "loan", "cheque",
    "account", "voucher", "receipt", "deposit", "statement", "address", "salary", "mortgage", "insurance",
    "pension", "app",
]  # fmt: skip
TROUBLES = ["missing", "not working", "has an extra fee", "needs to be changed"]
LABELS = [f"{thing} {trouble}" for thing in THINGS for trouble in TROUBLES][:77]
TICKETS = [
    "My new card still has not come.",
    "I was charged more than the price on my invoice.",
    "I can't log in, it says that my password is wrong.",
    "Where is the parcel that I ordered last week?",
    "Please switch my subscription to the yearly plan.",
    "The voucher is refused at the checkout.",
    "I have moved house, so please send letters to the new address.",
    "You promised me my money back a month ago.",
    "The transfer to my sister fails every time.",
    "Why did I pay five pounds on top of my deposit?",
    "I never got the statement for March.",
    "Hello, is anybody there?",
]
EXAMPLES = (
    "Ticket: I did not get a receipt.\nTopic: receipt missing\n\n"
    "Ticket: Your app crashes.\nTopic: app not working\n\n"
    "Ticket: The loan costs more than you said.\nTopic: loan has an extra fee\n\n"
)
LIST = f"Answer with the ticket's topic, and nothing else. Topics: {', '.join(LABELS)}."
INPUTS = {
    "prompts with three examples": [f"{EXAMPLES}Ticket: {ticket}\nTopic:" for ticket in TICKETS],
    "chats that list the labels": [
        [{"role": "system", "content": LIST}, {"role": "user", "content": ticket}] for ticket in TICKETS
    ],
}


async def measure(model: str, report: Report) -> None:
    engine = await start_engine(ModelSettings(name="model", model=model, engine={"max_model_len": 2048}))
    batcher, params = engine._one_pass.path.batcher, GenerateParams(labels=LABELS)

    async def label(inputs: list[object]) -> tuple[np.ndarray, int]:
        before = batcher.tokens
        results = await engine.in_one_pass(inputs, params, Context("pruning"))
        return np.array([list(result["probs"].values()) for result in results]), batcher.tokens - before

    try:
        for name, inputs in INPUTS.items():
            pruned, tokens = await label(inputs)
            with mock.patch("stokehold_worker.engine.vllm.generating.one_pass._LEAST_PRUNED", np.inf):
                whole, all_tokens = await label(inputs)
            moved = np.abs(pruned - whole).max()
            assert whole.min() > 0 and moved <= 0.001
            report.add(f"{name}: tokens run, pruned and whole", [tokens, all_tokens])
            report.add(f"{name}: the most that a share moved", f"{moved:.1e}")
    finally:
        await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    asyncio.run(measure(parser.parse_args().model, Report(None)))


if __name__ == "__main__":
    main()
