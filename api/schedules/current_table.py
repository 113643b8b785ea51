"""The one table with the current answers of all a schedule's files or rows."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from haloq.api.schedules.files import write_atomically
from haloq.api.schedules.history import question_digests
from haloq.api.schedules.kept_answers import KeptAnswers, kept_answers
from haloq.api.schedules.plan import keyed, open_subjects
from haloq.api.schedules.schedule import Schedule
from haloq.api.sources.outputs import format_of
from haloq.api.sources.subjects import QuestionSource, digest_of
from haloq.api.wire.results import Result


def replace_table(schedule: Schedule, path: Path) -> None:
    source = open_subjects(schedule)
    with kept_answers(path) as kept:
        results = _results(source, kept)
        if format_of(path.name) == "jsonl":
            results = (result for result in results if result.body or result.failure)
        write_atomically(path, source.layout(), results)
        kept.forget_unused()


def _results(source: QuestionSource[Any], kept: KeptAnswers) -> Iterator[Result]:
    """One with neither a body nor a failure stands for a question that waits. An outdated answer is none."""
    digests = question_digests(source)
    for key, subject in keyed(source.subjects()):
        content = digest_of(source.content_digest(subject))
        for question in source.questions:
            custom_id, label = source.names(subject, question)
            result = kept.use(key, digests[question.name], content) or Result(custom_id, None)
            earlier = {name: value for name, value in (result.label or {}).items() if name != "unchanged"}
            # A row may have moved, and a question may have a new name.
            yield replace(result, custom_id=custom_id, line=subject.line, label=earlier | label)
