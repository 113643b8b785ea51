"""The fields of a request that act in the same way on every chat format."""

import json
from dataclasses import replace

from haloq.api.wire.bodies import ChatBody, CompletionBody, Pattern
from haloq.api.wire.fields import invalid
from haloq.worker.frontend.formats import Reply
from haloq.worker.frontend.grammar import with_whitespace
from haloq.worker.frontend.parser import Parser, Phase
from haloq.worker.frontend.tokenizer import Tokenizer


def with_options(reply: Reply, request: ChatBody | CompletionBody) -> Reply:
    keeps_stop, shows_control = request.include_stop_str_in_output, not request.skip_special_tokens
    may_call = isinstance(request, ChatBody) and bool(request.active_tools)

    def new_parser() -> Parser:
        parser = reply.new_parser()
        parser.keeps_stop, parser.shows_control, parser.may_call = keeps_stop, shows_control, may_call
        return parser

    pattern = request.structured_outputs
    grammars = {Phase.CONTENT: _grammar_of(pattern)} if pattern else reply.grammars
    if (whitespace := request.guided_whitespace_pattern) is not None:
        grammars = {phase: with_whitespace(grammar, whitespace) for phase, grammar in grammars.items()}
    return replace(reply, new_parser=new_parser, grammars=grammars)


def warnings_about(request: ChatBody | CompletionBody, tokenizer: Tokenizer) -> list[str]:
    """Where a request runs, but perhaps not as its sender meant."""
    if isinstance(request, ChatBody):
        return _about_chat(request, tokenizer)
    is_plain_text = isinstance(request.prompt, str) and "parse_special" not in request.model_fields_set
    if marker := is_plain_text and tokenizer.spelt_marker(str(request.prompt)):
        return [
            f"the prompt spells the marker {marker}, which is taken as plain text. "
            'If you applied the chat template yourself, send "parse_special": true'
        ]
    return []


def _about_chat(request: ChatBody, tokenizer: Tokenizer) -> list[str]:
    found = []
    if request.verbosity != "medium":
        found.append("verbosity has no effect on this model; ask for the length that you want in the prompt")
    # A document may well mention a marker, but a templated prompt begins with one.
    own = (each for each in request.messages if each.role in ("system", "developer", "user"))
    openings = (part.text or "" for each in own for part in each.content[:1])
    if marker := next(filter(None, map(tokenizer.opening_marker, openings)), None):
        found.append(
            f"a message begins with the marker {marker}, which is taken as plain text. If you applied the "
            'chat template yourself, send it to /v1/completions with "parse_special": true'
        )
    return found


def _grammar_of(pattern: Pattern) -> str:
    if pattern.choice:
        return f"start: {' | '.join(json.dumps(text, ensure_ascii=False) for text in pattern.choice)}\n"
    from llguidance import LLMatcher, gbnf_to_lark

    if pattern.regex:
        return LLMatcher.grammar_from_regex(pattern.regex)
    try:
        return LLMatcher.grammar_from_lark(gbnf_to_lark.any_to_lark(pattern.grammar or ""))
    except Exception as error:  # the converter has no error of its own
        raise invalid("structured_outputs.grammar", f"is neither GBNF nor Lark: {str(error)[:200]}") from None
