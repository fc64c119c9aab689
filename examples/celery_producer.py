"""A plain Celery app as a producer. It needs celery[redis], and no Stokehold.

stokehold up examples/fleet.toml
python examples/celery_producer.py "$(cat ~/.stokehold/redis-url)"
"""

import sys

from celery import Celery, group

app = Celery(broker=sys.argv[1], backend=sys.argv[1])


def generate(*prompt):
    params = {"max_tokens": 8, "temperature": 0}
    return app.signature("stokehold.generate", prompt, {"params": params}, queue="stokehold.chat")


print("one task:", generate("Once upon a time").delay().get()["text"])

answers = group(generate(prompt) for prompt in ("Bees make", "Trains run on")).delay().get()
print("a group:", [answer["text"] for answer in answers])

# Each step names its queue, and takes the step before as its input.
chain = generate("The sea is") | app.signature("stokehold.embed", queue="stokehold.mini")
print("a chain:", len(chain.delay().get()["vectors"][0]), "numbers")
