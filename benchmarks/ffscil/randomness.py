"""Random streams, each derived from (seed, task, round, client, purpose) and from nothing else."""

import zlib

import numpy as np

NOBODY = -1


def derive_seed(seed: int, purpose: str, task: int = NOBODY, round_index: int = NOBODY, client: int = NOBODY) -> int:
    key = (task + 1, round_index + 1, client + 1, zlib.crc32(purpose.encode()))
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0] >> np.uint64(1))


def stream(
    seed: int, purpose: str, task: int = NOBODY, round_index: int = NOBODY, client: int = NOBODY
) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, task, round_index, client))
