"""The jobs of a run, drawn from a seed. No two have the same answer."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Shape = Literal["generate", "stream", "embed", "task", "chain", "chord"]

PLAIN_JOBS: dict[Shape, int] = {
    "task": 1,
    "chain": 3,
    "chord": 4,
}  # sent by plain Celery, and how many each holds
_WEIGHTS: dict[Shape, float] = {
    "generate": 45,
    "stream": 15,
    "embed": 30,
    "task": 2,
    "chain": 1.5,
    "chord": 1,
}


@dataclass(frozen=True, slots=True)
class Order:
    shape: Shape
    prompt: str
    tokens: int
    model: str = "chat"
    tenant: str | None = None
    priority: str = "normal"
    deadline: float | None = None
    idempotency_key: str | None = None

    @property
    def jobs(self) -> int:
        return PLAIN_JOBS.get(self.shape, 1)


def repeated(prompt: str, tokens: int) -> str:
    """What the fake engine answers."""
    words = prompt.split()
    return "".join(f" {words[index % len(words)]}" for index in range(tokens))


def orders(seed: int, *, plain_only: bool) -> Iterator[Order]:
    draw = random.Random(f"jobs {seed}")
    shapes = list(PLAIN_JOBS if plain_only else _WEIGHTS)
    while True:
        [shape] = draw.choices(shapes, [_WEIGHTS[shape] for shape in shapes])
        name = f"job{draw.getrandbits(64):x}"
        yield Order(
            shape,
            prompt=f"{name} says" + " more" * (1000 if draw.random() < 0.01 else 1),  # some go by reference
            tokens=draw.randint(3, 10),
            model="chat" if plain_only else draw.choice(["chat"] * 4 + ["left", "right"]),
            tenant=draw.choice([None, "ann", "bob", "cy"]),
            priority=draw.choice(["high", "normal", "normal", "normal", "low", "bulk"]),
            deadline=draw.uniform(0.2, 3) if draw.random() < 0.02 else None,
            idempotency_key=name if draw.random() < 0.25 else None,
        )
