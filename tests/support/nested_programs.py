"""Seeded programs of nested loops, branches, constants and aliased results. Every result has fixed bits."""

import random

import jax.numpy as jnp
import numpy as np
from jax import lax
from programs import Program

SIZES, KINDS = [64, 64, 3, 5000], ["mix", "table", "swap", "update", "sort", "constant"]
# Products of two factors, round the sizes of a warp and of a block.
AWKWARD_SIZES = [1, 3, 31, 33, 35, 63, 65, 129, 255, 391, 1025, 2047, 4097]
AWKWARD_KINDS = ["mix", "table", "swap", "update", "sort", "rows", "columns", "scatter", "slice", "transpose", "cumsum"]


def _statement(rng, depth, sizes, kinds):
    """A function from a tuple of arrays to another like it."""
    at, other, number = rng.randrange(len(sizes)), rng.randrange(len(sizes)), rng.randrange(1, 99)
    kind = rng.choice(["while", "scan", "counted", "cond", "switch"] if depth and rng.random() < 0.7 else kinds)
    blocks = [
        _block(rng, depth - 1, sizes, kinds) for _ in range({"cond": 2, "switch": 3}.get(kind, kind not in kinds))
    ]
    table = np.array([rng.randrange(1000) for _ in range(sizes[at])], np.int32)
    # The longer counts are not unrolled in full.
    count = rng.choice([0, 1, 2, 5, 211] if depth == 1 else [1, 2, 3])

    def put(state, value):
        return (*state[:at], value, *state[at + 1 :])

    def run(state):
        digest = state[other].sum() % 1009
        size = len(table)
        matrix = state[at].reshape(max(rows for rows in range(1, int(size**0.5) + 1) if size % rows == 0), -1)
        match kind:
            case "rows" | "columns":
                # Floats show a change in the order of a sum.
                sums = jnp.sin(matrix.astype("f4")).sum(int(kind == "rows"), keepdims=True)
                return put(state, (matrix + lax.bitcast_convert_type(sums, "i4") % 997).ravel())
            case "scatter":
                return put(state, state[at].at[state[other] % size].add(state[other] % 7))
            case "slice":
                part = lax.dynamic_slice(state[at], [digest % size], [size // 3 + 1])
                return put(state, lax.dynamic_update_slice(state[at], part[::-1] + 1, [number % size]))
            case "transpose":
                return put(state, lax.optimization_barrier(matrix.T).ravel() + digest)
            case "cumsum":
                return put(state, jnp.cumsum(state[at] % 11) + jnp.argmax(state[other]).astype("i4"))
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


def _block(rng, depth, sizes, kinds):
    statements = [_statement(rng, depth, sizes, kinds) for _ in range(rng.randrange(1, 3))]

    def run(state):
        for statement in statements:
            state = statement(state)
        return state

    return run


def awkward_program(seed):
    first, *others = random.Random(seed).sample(AWKWARD_SIZES, 3)
    return nested_program(seed, [first, first, *others], AWKWARD_KINDS)


def nested_program(seed, sizes=SIZES, kinds=KINDS):
    rng = random.Random(seed)
    first, second = _block(rng, 3, sizes, kinds), _block(rng, 2, sizes, kinds)

    def fn(*state):
        results = second(first(state))
        return *results, results[0], state[2], np.arange(7, dtype=np.int32)

    donated = tuple(index for index in range(len(sizes)) if rng.random() < 0.3)
    return Program(fn, [((size,), np.int32) for size in sizes], donated=donated)


def short_rows():
    """XLA sums several such rows in each warp, and the last warp of a block has fewer lanes."""

    def step(turn, arrays):
        return [jnp.sin(x + turn) / (1 + (x * x).sum(1, keepdims=True)) + x.max(1, keepdims=True) / 4 for x in arrays]

    shapes = [(40, 2), (17, 2), (25, 4), (13, 8), (3, 16)]
    return Program(lambda *arrays: lax.fori_loop(0, 5, step, list(arrays)), shapes)
