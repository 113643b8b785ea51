"""The process that holds the engine. One thread computes; another only reads the worker's messages."""

import gc
import json
import logging
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from haloq.api.store.live_ids import is_live, is_streamed
from haloq.api.store.records import PackedResult, without_body
from haloq.api.wire.deltas import Delta
from haloq.api.wire.endpoints import endpoint_at
from haloq.api.wire.errors import FileChangedError, HaloqError, RequestError
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.source import Request
from haloq.worker.engine.engine import Engine
from haloq.worker.engine.fingerprint import file_times
from haloq.worker.engine.job import Outcome
from haloq.worker.engine.loading import hold_model, open_engine
from haloq.worker.errors import AdmissionError, BackendError, ModelError
from haloq.worker.files.held import HeldFiles
from haloq.worker.frontend.documents.long_documents import LongDocuments
from haloq.worker.frontend.documents.question import prepare_request
from haloq.worker.frontend.frontend import ContextError, Frontend
from haloq.worker.frontend.grammar import compiled_bytes
from haloq.worker.frontend.responses import Prepared
from haloq.worker.memory.counters import Counters
from haloq.worker.service import messages
from haloq.worker.service.logs import describe_without_text, start_logging
from haloq.worker.service.rates import record_rates
from haloq.worker.settings import EngineSettings, answers_room_bytes

REPORT_SECONDS = 0.25
IDLE_SECONDS = 0.1
RATES_SECONDS = 60.0
_WRITING_SECONDS = 60.0
_LEAST_ANSWERS = 256  # that may be prepared at once
_log = logging.getLogger("haloq.engine")


class _StopRequestedError(BaseException):
    """Leaves a sweep between two row tiles."""


class _BeingWrittenError(ModelError):
    """The model may be sound once its writer has finished."""


class _Child:
    def __init__(self, pipe: Connection, load: messages.Load) -> None:
        self._pipe = pipe
        self._load = load
        self._inbox: queue.SimpleQueue[messages.ToEngine] = queue.SimpleQueue()
        self._engine: Engine | None = None
        self._counters = Counters()
        self._frontend: Frontend | None = None
        self._documents = LongDocuments(load.model_name, self._stay_in_touch)
        self._arrived: dict[str, messages.Assignment] = {}
        self._running: dict[str, tuple[Request, Prepared]] = {}
        self._answers: list[messages.Answer] = []
        self._deltas: list[tuple[str, list[Delta]]] = []
        self._streamed_tokens: dict[str, int] = {}  # by ticket, when its deltas were last taken
        self._received = 0
        self._submitted_since_step = 0
        self._reported_at = self._rated_at = 0.0

    def run(self, files: HeldFiles) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self._inbox.put(messages.Stop()))
        threading.Thread(target=self._read_pipe, daemon=True).start()
        with open_engine(
            self._load.settings,
            self._on_progress,
            counters=self._counters,
            held=files,
            on_fingerprint=lambda fingerprint: self._pipe.send(messages.Identified(fingerprint)),
        ) as engine:
            frontend = Frontend(self._load.settings.model, engine.info.context, self._load.settings.vision)
            files.require_in_place()
            self._engine, self._frontend = engine, frontend
            gc.freeze()  # a full collection would otherwise visit every module and the vocabulary
            self._pipe.send(messages.Ready(engine.info))
            try:
                while True:
                    self._advance(engine, frontend)
            except _StopRequestedError:
                self._report()
                engine.checkpoint()

    @property
    def is_ready(self) -> bool:
        return self._engine is not None

    def _advance(self, engine: Engine, frontend: Frontend) -> None:
        if engine.idle and not self._arrived and not self._documents:
            engine.step()  # it computes nothing, but gives memory back if the machine needs it
            self._on_progress()
            with suppress(queue.Empty):
                self._obey(self._inbox.get(block=not self._arrived, timeout=IDLE_SECONDS))
        self._on_progress()
        while self._arrived and self._has_room(engine):
            self._submit(engine, frontend, self._arrived.pop(next(iter(self._arrived))))
            self._on_progress()
            if engine.has_live_calls:
                break
        self._documents.feed(engine)
        if not engine.idle:
            self._take(engine, engine.step())
            if engine.idle or time.monotonic() - self._rated_at > RATES_SECONDS:
                record_rates(self._load.settings.model, engine.counters)
                self._rated_at = time.monotonic()
        self._submitted_since_step = 0

    def _has_room(self, engine: Engine) -> bool:
        """For one more request. The others wait packed."""
        info, running = engine.info, [prepared for _, prepared in self._running.values()]
        if sum(len(prepared.answers) for prepared in running) >= max(4 * info.max_sequences, _LEAST_ANSWERS):
            return False
        grammars = {grammar for prepared in running for grammar in prepared.answers[0].grammars}
        held_bytes = sum(prepared.logprobs_bytes for prepared in running) + sum(map(compiled_bytes, grammars))
        return held_bytes < answers_room_bytes(info.max_sequences, info.context)

    def _take(self, engine: Engine, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self._documents.accept(engine, outcome)
            self._answer(outcome, engine.info.fingerprint)
            if outcome.job.choices[0].sampling.top_logprobs is not None:
                self._stay_in_touch()  # such responses are large, so they leave one at a time

    def _submit(self, engine: Engine, frontend: Frontend, assignment: messages.Assignment) -> None:
        live, request = is_live(assignment.ticket), without_body(assignment.packed.record)
        try:
            characters = assignment.packed.long_text_characters(frontend.most_characters)
            frontend.refuse_huge(characters, endpoint_at(request.url).prompt_field)
            request, seed = assignment.packed.unpack()
            prepared = prepare_request(frontend, request, seed, assignment.submitted_at)
            if not isinstance(prepared, Prepared):
                on_end = partial(self._answer_with, assignment.ticket, request)
                self._documents.add(assignment.ticket, prepared, assignment.part_answers, on_end, live)
                return
            engine.submit(replace(prepared.job, id=assignment.ticket, live=live))
        except Exception as error:
            needed = error.needed_tokens if isinstance(error, ContextError) else 0
            # Nobody waits on the line for a larger worker to be started.
            could_fit = engine.info.context < needed <= frontend.model_context and not live
            self._answers.append(
                messages.Answer(assignment.ticket, _failed(request, error), needed if could_fit else None)
            )
        else:
            self._running[assignment.ticket] = (replace(request, body={}), prepared)
            self._submitted_since_step += 1
            if is_streamed(assignment.ticket):
                head = json.dumps(prepared.head(self._load.model_name, engine.info.fingerprint))
                self._deltas.append((assignment.ticket, [Delta(0, "head", 0, head)]))
                self._streamed_tokens[assignment.ticket] = 0

    def _answer(self, outcome: Outcome, fingerprint: str) -> None:
        if outcome.job.id not in self._running:
            return  # a part of a long document, or cancelled in the step that finished it
        request, prepared = self._running.pop(outcome.job.id)
        try:
            body = prepared.response(outcome, self._load.model_name, fingerprint, listed=iter)
        except Exception as error:
            self._answer_with(outcome.job.id, request, error)
        else:
            self._answer_with(outcome.job.id, request, body)

    def _answer_with(self, ticket: str, request: Request, body: dict[str, Any] | Exception) -> None:
        result = _failed(request, body) if isinstance(body, Exception) else Result.of(request, body)
        self._answers.append(messages.Answer(ticket, PackedResult.around(result)))

    def _on_progress(self) -> None:
        while not self._inbox.empty():
            self._obey(self._inbox.get())
        if self._engine and self._frontend:
            self._tend_live_calls(self._engine, self._frontend)
        self._stay_in_touch()

    def _tend_live_calls(self, engine: Engine, frontend: Frontend) -> None:
        """They begin, stream and end also in the middle of a sweep."""
        for ticket in (arrived := list(filter(is_live, self._arrived))):
            self._submit(engine, frontend, self._arrived.pop(ticket))
        self._take(engine, ended := engine.take_live_outcomes())
        if arrived or ended:
            self._documents.feed(engine)
        for ticket, before in list(self._streamed_tokens.items()):
            if ticket not in self._running:
                del self._streamed_tokens[ticket]
                continue
            _, prepared = self._running[ticket]
            self._streamed_tokens[ticket] = tokens = sum(len(answer.tokens) for answer in prepared.answers)
            if tokens > before and (deltas := list(prepared.deltas())):
                self._deltas.append((ticket, deltas))

    def _stay_in_touch(self) -> None:
        if (
            self._answers
            or self._deltas
            or self._documents.answered_parts
            or time.monotonic() - self._reported_at >= REPORT_SECONDS
        ):
            self._report()

    def _obey(self, message: messages.ToEngine) -> None:
        match message:
            case messages.Work(assignments):
                self._arrived |= {assignment.ticket: assignment for assignment in assignments}
                self._received += len(assignments)
            case messages.Cancel(tickets):
                for ticket in tickets:
                    self._arrived.pop(ticket, None)
                    if self._engine:
                        self._documents.cancel(self._engine, ticket)
                    if self._running.pop(ticket, None) and self._engine:
                        self._engine.cancel(ticket)
            case messages.Stop():
                raise _StopRequestedError

    def _report(self) -> None:
        counters = self._counters
        in_engine = max(counters.waiting_jobs, self._submitted_since_step)
        waiting = len(self._arrived) + min(in_engine, len(self._running) + len(self._documents))
        parts, self._documents.answered_parts = self._documents.answered_parts, []
        prompts = self._engine.prompts.unread() if self._engine else {}
        self._pipe.send(
            messages.Report(counters, self._received, waiting, self._answers, parts, self._deltas, prompts)
        )
        self._answers, self._deltas, self._reported_at = [], [], time.monotonic()

    def _read_pipe(self) -> None:
        try:
            while True:
                self._inbox.put(self._pipe.recv())
        except (EOFError, OSError):
            self._inbox.put(messages.Stop())


def _failed(request: Request, error: Exception) -> Result:
    if isinstance(error, RequestError):
        return Result.of(request, failure=Failure.refusal(error))
    _log.error("line %s failed with %s", request.line, describe_without_text(error))
    failure = Failure("internal_error", f"{type(error).__name__}: {error}"[:1000], status_code=500)
    return Result.of(request, failure=failure)


def _serve(pipe: Connection, load: messages.Load) -> None:
    """If the model's files change, it ends with no blame on any request, and the worker starts another."""
    files, child = hold_model(load.settings), _Child(pipe, load)
    try:
        child.run(files)
    except Exception as error:
        changed = files.changed()
        if changed and child.is_ready:
            _log.warning("%s was written to: unfinished answers are dropped, and it is loaded again", changed)
        elif changed or (isinstance(error, ModelError | FileChangedError) and _is_new(load.settings)):
            raise _BeingWrittenError(error) from None
        else:
            raise


def _is_new(settings: EngineSettings) -> bool:
    return any(abs(time.time() - at / 1e9) < _WRITING_SECONDS for at in file_times(settings))


def main() -> None:
    start_logging()
    pipe = Connection(int(sys.argv[1]))
    try:
        _serve(pipe, pipe.recv())
    except _StopRequestedError:
        pass  # while the model was loading
    except HaloqError as error:
        may_pass = isinstance(error, AdmissionError | BackendError | _BeingWrittenError)
        pipe.send(messages.Failed(str(error), may_pass))
        sys.exit(1)
    except Exception as error:
        _log.error("the engine failed with %s", describe_without_text(error))
        reason = f": {error.strerror}" if isinstance(error, OSError) else ""
        pipe.send(messages.Failed(f"the engine failed with {type(error).__name__}{reason}"))
        sys.exit(1)


if __name__ == "__main__":
    main()
