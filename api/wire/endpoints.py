"""The table of endpoints. Each is a chat or a completion, in a wording of its own."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from haloq.api.wire.errors import RequestError
from haloq.api.wire.responses_input import CHAT_NAMES, as_chat_request
from haloq.api.wire.responses_output import as_response, settings_of
from haloq.api.wire.source import ENDPOINTS

Json = dict[str, Any]
Wording = Callable[[Json], Json]

CHAT_URL, COMPLETIONS_URL, RESPONSES_URL = ENDPOINTS


def _as_it_is(body: Json) -> Json:
    return body


@dataclass(frozen=True)
class Endpoint:
    is_chat: bool
    prompt_field: str
    reword_request: Wording = _as_it_is
    # From the request, what rewords its answer. It holds none of the prompt.
    answer_wording: Callable[[Json], Wording] = lambda _: _as_it_is
    field_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from a chat's

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Errors name a field as the sender did."""
        try:
            yield
        except RequestError as error:
            param = error.param or ""
            if name := self.field_names.get(re.split(r"[.\[]", param)[0]):
                error.message, error.param = re.sub(f"^{re.escape(param)}", name, error.message), name
                error.args = (error.message,)
            raise


_ENDPOINTS = {
    CHAT_URL: Endpoint(is_chat=True, prompt_field="messages"),
    COMPLETIONS_URL: Endpoint(is_chat=False, prompt_field="prompt"),
    RESPONSES_URL: Endpoint(
        is_chat=True,
        prompt_field="input",
        reword_request=as_chat_request,
        answer_wording=lambda request: partial(as_response, settings_of(request)),
        field_names=CHAT_NAMES,
    ),
}


def endpoint_at(url: str) -> Endpoint:
    if url not in ENDPOINTS:
        message = f"url: {str(url)[:80]!r} is not served; use {' or '.join(ENDPOINTS)}"
        raise RequestError(message, "invalid_url", "url")
    return _ENDPOINTS[url]
