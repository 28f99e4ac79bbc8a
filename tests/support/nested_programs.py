"""Seeded programs of nested loops, branches, constants and aliased results. Integers make every result exact."""

import random

import jax.numpy as jnp
import numpy as np
from jax import lax
from programs import Program

SHAPES = [(64,), (64,), (3,), (5000,)]


def _statement(rng, depth):
    """A function from a tuple of arrays to another like it."""
    at, other, number = rng.randrange(len(SHAPES)), rng.randrange(len(SHAPES)), rng.randrange(1, 99)
    kinds = ["mix", "table", "swap", "update", "sort", "constant"]
    kind = rng.choice(["while", "scan", "counted", "cond", "switch"] if depth and rng.random() < 0.7 else kinds)
    blocks = [_block(rng, depth - 1) for _ in range({"cond": 2, "switch": 3}.get(kind, kind not in kinds))]
    table = np.array([rng.randrange(1000) for _ in range(SHAPES[at][0])], np.int32)
    # The longer counts are not unrolled in full.
    count = rng.choice([0, 1, 2, 5, 211] if depth == 1 else [1, 2, 3])

    def put(state, value):
        return (*state[:at], value, *state[at + 1 :])

    def run(state):
        digest = state[other].sum() % 1009
        match kind:
            case "mix":
                return put(state, (jnp.roll(state[at], 1) * number + digest) % 65521)
            case "table":
                return put(state, state[at] ^ jnp.asarray(table)[(state[at] + digest) % len(table)])
            case "swap":
                return (state[1], state[0], *state[2:])
            case "update":
                return put(state, state[at].at[digest % len(table)].set(number))
            case "sort":
                return put(state, jnp.sort(state[at])[::-1] + digest)
            case "constant":
                return put(state, jnp.asarray(table))
            case "while":
                return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, blocks[0](s[1])), (digest % 4, state))[1]
            case "counted":
                return lax.fori_loop(0, count, lambda i, s: put(blocks[0](s), s[at] + i), state)
            case "scan":
                state, sums = lax.scan(lambda s, x: (blocks[0](s), s[other].sum() + x), state, jnp.arange(count + 1))
                return put(state, state[at] + (sums * jnp.arange(count + 1)).sum() % 97)
            case "cond":
                return lax.cond(digest % 2 == 0, *blocks, state)
        return lax.switch(digest % 5 - 1, blocks, state)

    return run


def _block(rng, depth):
    statements = [_statement(rng, depth) for _ in range(rng.randrange(1, 3))]

    def run(state):
        for statement in statements:
            state = statement(state)
        return state

    return run


def nested_program(seed):
    rng = random.Random(seed)
    first, second = _block(rng, 3), _block(rng, 2)

    def fn(*state):
        results = second(first(state))
        return *results, results[0], state[2], np.arange(7, dtype=np.int32)

    donated = tuple(index for index in range(len(SHAPES)) if rng.random() < 0.3)
    return Program(fn, [(shape, np.int32) for shape in SHAPES], donated=donated)
