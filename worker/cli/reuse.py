"""The answers that `submit` need not ask for again: those of a sample, and of the source's latest batch."""

from haloq.api.sources.earlier_answers import EarlierAnswers, IndexedSource, index_path
from haloq.api.sources.subjects import QuestionSource
from haloq.api.store.batches import Batches
from haloq.api.store.samples import Sample
from haloq.api.wire.results import Result
from haloq.api.wire.source import Request, Source
from haloq.api.wire.status import Batch
from haloq.worker.cli.source_options import SourceOptions
from haloq.worker.cli.terminal import say
from haloq.worker.files.folders import home_folder


class Reuse:
    def __init__(
        self, batches: Batches, batch: Batch, options: SourceOptions, requests: Source, fresh: bool
    ) -> None:
        self.requests = requests  # to be fed, so that a later batch can reuse this one
        self._sample, self._earlier = Sample(batches, options.name), None
        if not fresh:
            self._sample.load()
        if options.limit:
            self._sample.save(batch.id, requests)
        if isinstance(requests, QuestionSource):
            path = index_path(home_folder() / "submitted-v1", batches, options.name)
            self._earlier = None if fresh else EarlierAnswers(batches, batch, path)
            self.requests = requests if options.limit else IndexedSource(requests, batch.id, path)

    def answer(self, request: Request) -> Result | None:
        return self._sample.answer(request) or (self._earlier.answer(request) if self._earlier else None)

    def report(self) -> None:
        if self._sample.reused:
            say(f"{self._sample.reused:,} answers are reused from the --limit sample")
        if self._earlier and self._earlier.batch and self._earlier.reused:
            count, batch_id = self._earlier.reused, self._earlier.batch.id
            say(f"{count:,} answers are reused from {batch_id}. --fresh would ask for them again")
