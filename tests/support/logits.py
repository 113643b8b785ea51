import numpy as np

from haloq.worker.engine.loading import open_engine
from haloq.worker.settings import EngineSettings


def model_logits(model, tokens, exact=True):
    """The engine's logits at every position, on the CPU."""
    settings = EngineSettings(model, backend="cpu", context=len(tokens) + 1, max_sequences=1, exact=exact)
    with open_engine(settings) as engine:
        return np.concatenate([block.copy() for block in engine.logits(list(tokens))])
