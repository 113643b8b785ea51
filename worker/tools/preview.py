"""What a source would cost, from a model's header alone."""

import hashlib
import time
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import Request
from haloq.worker.engine.admission import LEAST_SHARED_TOKENS
from haloq.worker.engine.job import Job
from haloq.worker.engine.sequence import Tokens, common_length
from haloq.worker.frontend.documents.inquiry import Inquiry
from haloq.worker.frontend.documents.question import prepare_request
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.responses import Prepared

_REMEMBERED_BLOCKS = 2**19


class Sharing:
    """Counts the prompt tokens that are left when each common prefix is computed once."""

    def __init__(self) -> None:
        self.tokens = 0
        self._prefixes: dict[bytes, None] = {}  # of whole blocks, oldest first
        self._previous: Tokens = np.empty(0, np.int32)

    def add(self, prompt: Tokens) -> None:
        shared = common_length(prompt[:-1], self._previous)
        digest = hashlib.blake2b(digest_size=8)
        for end in range(LEAST_SHARED_TOKENS, len(prompt), LEAST_SHARED_TOKENS):
            digest.update(prompt[end - LEAST_SHARED_TOKENS : end].tobytes())
            if (prefix := digest.digest()) in self._prefixes:
                shared = max(shared, end)
            self._prefixes[prefix] = None
        if len(self._prefixes) > _REMEMBERED_BLOCKS:
            self._prefixes = dict.fromkeys(list(self._prefixes)[-_REMEMBERED_BLOCKS // 2 :])
        self.tokens += len(prompt) - (shared if shared >= LEAST_SHARED_TOKENS else 0)
        self._previous = prompt


@dataclass
class Preview:
    frontend: Frontend
    prompt_tokens: int = 0
    longest_tokens: int = 0
    output_tokens: int = 0  # at most
    split_requests: int = 0
    warnings: Counter[str] = field(default_factory=Counter)  # with the number of requests for each
    sharing: Sharing = field(default_factory=Sharing)
    sharing_with_schemas_last: Sharing = field(default_factory=Sharing)
    _now: float = field(default_factory=time.time)
    _sound_images: Container[bytes] = ()

    def add(self, request: Request) -> tuple[list[Job], int]:
        """The jobs of its first round, and how many parts its document has. Raises `RequestError`."""
        jobs, parts, warnings = self._jobs(request)
        self.warnings.update(warnings)
        # An image can be broken past its header. The questions about it follow one another.
        images = {image.digest: image for job in jobs for image in job.images}
        for digest in [digest for digest in images if digest not in self._sound_images]:
            images[digest].draw()
        self._sound_images = set(images)
        for job in jobs:
            self.prompt_tokens += len(job.prompt)
            self.longest_tokens = max(self.longest_tokens, len(job.prompt))
            self.output_tokens += job.max_tokens * len(job.choices)
            self.sharing.add(job.prompt)
        for job in self._with_schema_last(request, jobs):
            self.sharing_with_schemas_last.add(job.prompt)
        self.split_requests += parts > 1
        return jobs, parts

    def _jobs(self, request: Request) -> tuple[list[Job], int, Sequence[str]]:
        prepared = prepare_request(self.frontend, request, request.seed, self._now)
        if isinstance(prepared, Prepared):
            return [prepared.job], 1, prepared.warnings
        inquiry = Inquiry(prepared)
        inquiry.begin(parts := inquiry.split(lambda: None))
        return [pending.prepare().job for pending in inquiry.pending_jobs], len(parts), ()

    def _with_schema_last(self, request: Request, jobs: list[Job]) -> list[Job]:
        body = request.body
        if "messages" not in body or not body.get("response_format") or body.get("schema_position") == "last":
            return jobs
        try:
            return self._jobs(replace(request, body=body | {"schema_position": "last"}))[0]
        except RequestError:
            return jobs
