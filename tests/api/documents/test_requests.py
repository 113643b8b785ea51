"""Documents on their way into requests and prompts."""

import base64

import pytest

from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.recipe import Recipe
from haloq.api.wire.errors import RequestError
from haloq.worker.frontend.documents.question import prepare_request
from haloq.worker.frontend.frontend import Frontend
from support.documents import picture, write_pdf
from support.models import tiny_model
from support.vision import data_url, tiny_vision


@pytest.fixture(scope="module")
def blind():
    return Frontend(tiny_model("llama"), 2048)


@pytest.fixture(scope="module")
def sighted():
    model, vision = tiny_vision("llama")
    return Frontend(model, 8192, vision)


def source(path, **options):
    return Recipe(
        [str(path)], [Question("answer", "2 words?")], Asking(max_tokens=5, detail="low"), **options
    ).open()


def test_a_scanned_page_is_left_out_only_without_vision(blind, sighted, tmp_path):
    (request,) = source(write_pdf(tmp_path / "a.pdf", picture("A"), "Due: 120"))
    seen, unseen = (prepare_request(frontend, request, 0, 0) for frontend in (sighted, blind))
    assert (len(seen.job.images), seen.warnings) == (1, [])
    assert unseen.warnings == ["this model has no vision, so it did not see the image of page 1"]
    for frontend, prepared in ((sighted, seen), (blind, unseen)):
        assert "Due: 120\n2 words?" in frontend.tokenizer.decode(frontend.token_ids(prepared.job.prompt))


def test_a_file_with_no_text_left_fails_without_vision(blind, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", "One", "Two")
    (request,) = source(path, pdf="images")
    with pytest.raises(RequestError, match=r"page 1 is a scan or goes as an image, like 1 more.*--vision"):
        prepare_request(blind, request, 0, 0)
    assert (
        source(path).identity() == source(path, pdf="text").identity() != source(path, pdf="both").identity()
    )


def test_file_parts_are_read_where_they_are_submitted(blind, tmp_path):
    pdf = write_pdf(tmp_path / "a.pdf", "Typed", picture("A")).read_bytes()
    file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{base64.b64encode(pdf).decode()}"}
    photo = {"type": "image_url", "image_url": {"url": data_url(picture())}}

    def line(name, *parts, url="/v1/chat/completions", key="messages"):
        return {"custom_id": name, "url": url, "body": {key: [{"role": "user", "content": list(parts)}]}}

    chat, response, with_photo, stored, broken = JsonlSource.from_requests(
        [
            line("a", {"type": "file", "file": file}),
            line("b", {"type": "input_file", **file}, url="/v1/responses", key="input"),
            line("c", {"type": "file", "file": file}, photo),
            line("d", {"type": "file", "file": {"file_id": "file-1"}}),
            line("e", {"type": "file", "file": file | {"file_data": "?"}}),
        ]
    )
    for request in (chat, response):
        prepared = prepare_request(blind, request, 0, 0)
        assert "Typed" in blind.tokenizer.decode(prepared.job.prompt.tolist())
        assert ["page 2" in warning for warning in prepared.warnings] == [True, True]
    with pytest.raises(RequestError, match="no vision"):
        prepare_request(blind, with_photo, 0, 0)
    assert "file_data" in stored.error.message and "a.pdf: file_data is not valid" in broken.error.message
