"""What a person asks on the page: questions with their fields, about uploaded files."""

from collections import Counter
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from haloq.api.http.uploads import UPLOAD_ID, Uploads
from haloq.api.sources.folder import FolderSource
from haloq.api.sources.questions import Asking, Json, Question
from haloq.api.sources.subjects import QuestionSource
from haloq.api.sources.table import TableSource, placeholders
from haloq.api.sources.tables.table_file import SUFFIXES as TABLE_SUFFIXES
from haloq.api.sources.tables.table_file import TableOptions
from haloq.api.store.batches import LONGEST_LABEL
from haloq.api.wire.answer_fields import distinct
from haloq.api.wire.errors import HaloqError

MAX_FILES = 10_000
SAMPLE_ROWS = 5

_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
_Kind = Literal["text", "number", "integer", "boolean", "date", "choice"]


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid")


class UploadedFile(_Form):
    id: Annotated[str, Field(pattern=UPLOAD_ID)]
    name: Annotated[str, Field(min_length=1, max_length=512)]
    size_bytes: int = 0


class AnswerField(_Form):
    name: _Name
    kind: _Kind = "text"
    description: Annotated[str, Field(max_length=1000)] = ""
    choices: Annotated[list[_Name], Field(max_length=200)] = []

    def json_schema(self) -> Json:
        """It may be null, so that the model can say that a document is silent."""
        described = {"description": self.description} if self.description.strip() else {}
        if self.kind == "choice":
            if not self.choices:
                raise HaloqError(f"the field {self.name!r} needs its choices, with commas between them")
            return {"enum": [*dict.fromkeys(self.choices), None]} | described
        json_type = "string" if self.kind in ("text", "date") else self.kind
        return {"type": [json_type, "null"]} | ({"format": "date"} if self.kind == "date" else {}) | described


class AskedQuestion(_Form):
    name: _Name
    prompt: Annotated[str, Field(max_length=20_000)]
    fields: Annotated[list[AnswerField], Field(max_length=50)] = []

    def question(self) -> Question:
        for name, count in Counter(field.name for field in self.fields).items():
            if count > 1:
                raise HaloqError(f"{count} fields of {self.name!r} are named {name!r}: give each its own")
        properties = {field.name: field.json_schema() for field in self.fields}
        schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
        return Question(self.name, self.prompt, {"type": "object"} | schema if self.fields else None)


class Job(_Form):
    """It is stored beside the uploads, so a new attribute needs a default."""

    version: Literal[1] = 1
    files: Annotated[list[UploadedFile], Field(min_length=1, max_length=MAX_FILES)]
    questions: Annotated[list[AskedQuestion], Field(min_length=1, max_length=50)]
    is_sample: bool = False
    label: Annotated[str, Field(max_length=LONGEST_LABEL)] = ""
    model: Annotated[str, Field(max_length=1000)] = ""
    evidence: bool = True
    max_tokens: Annotated[int, Field(ge=1, le=1_000_000)] = 1024
    pdf: Literal["text", "images", "both"] = "text"
    sheet: Annotated[str, Field(max_length=100)] = ""
    header_row: Annotated[int, Field(ge=0)] | None = None

    @property
    def is_table(self) -> bool:
        return len(self.files) == 1 and PurePath(self.files[0].id).suffix in TABLE_SUFFIXES

    @property
    def title(self) -> str:
        first, others = self.files[0].name[:150], len(self.files) - 1
        return self.label.strip() or (f"{first} and {others:,} more" if others else first)

    def open(self, uploads: Uploads) -> QuestionSource[Any]:
        """It reads a table, so call it only in a process whose memory is watched."""
        questions = [each.question() for each in self.questions]
        asking = Asking(
            max_tokens=self.max_tokens, model=self.model or None, evidence=self.evidence, stop_repeats=True
        )
        asking.check(questions)
        paths = [uploads.path(file.id) for file in self.files]
        for file, path in zip(self.files, paths, strict=True):
            if not path.is_file():
                raise HaloqError(f"{file.name} is no longer on the server: add it again")
        limit = SAMPLE_ROWS if self.is_sample else None
        if self.is_table:
            options = TableOptions(sheet=self.sheet or None, header_row=self.header_row)
            return TableSource(paths[0], questions, asking, limit, options)
        files = dict(zip(distinct(file.name for file in self.files), paths, strict=True))
        return FolderSource(files, questions, asking, limit, pdf=self.pdf)

    def warnings(self) -> list[str]:
        columns = [] if self.is_table else [n for each in self.questions for n in placeholders(each.prompt)]
        return [
            f"{{{name[:80]}}} goes to the model as it stands: only a table that is given alone has columns"
            for name in dict.fromkeys(columns)
        ]
