"""Give each job its decoder. This is safe on any thread, and slow for a new grammar."""

import threading
from typing import TYPE_CHECKING

from serve_app.engine.decoding.causal import CausalDecoder
from serve_app.engine.decoding.costs import Costs
from serve_app.engine.decoding.decoder import Decoder
from serve_app.engine.decoding.diffusion import DiffusionDecoder
from serve_app.engine.decoding.writer import Writer
from serve_app.engine.loading.loader import LoadedModel
from serve_app.engine.model.head import Head
from serve_app.jobs import Job

if TYPE_CHECKING:
    from serve_app.engine.decoding.grammar import Grammars


class Decoders:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._grammars: Grammars | None = None
        self._grammars_lock = threading.Lock()

    def grammars(self) -> "Grammars":
        """Building their tokenizer takes seconds, so a server calls this while it warms up."""
        from serve_app.engine.decoding.grammar import Grammars  # needs llguidance, which the tools do without

        model = self._model
        assert model.tokenizer_file
        with self._grammars_lock:
            if self._grammars is None:
                self._grammars = Grammars(
                    model.tokenizer_file, model.weights.vocabulary_size, model.denoising.stop_tokens
                )
        return self._grammars

    def for_job(self, job: Job, costs: Costs) -> Decoder:
        config = self._model.denoising.for_job(job)
        weights = self._model.weights
        matcher = None
        if job.constraint:
            reply_so_far = job.tokens[len(job.tokens) - job.produced :]
            matcher = self.grammars().matcher(job.constraint, reply_so_far)
        writer = Writer(job, config, Head(weights), matcher)
        if job.sampling.decoding == "causal":
            return CausalDecoder(job, config, writer, weights.vocabulary_size, costs)
        return DiffusionDecoder(job, config, writer, weights.vocabulary_size)
