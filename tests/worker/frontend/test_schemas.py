"""A model that writes at random must still meet the schema."""

import datetime
import itertools
import json
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from haloq.api.wire.errors import RequestError
from haloq.worker.frontend.schemas import MAX_REFERENCED_LEVELS
from support.chat import noise, prepare, respond, scripted, tiny_frontend
from support.shared import shared_path

WORD = {"type": "string", "maxLength": 5}
SCHEMAS = [
    {"type": "number", "minimum": 0.1, "maximum": 0.2},
    {"type": "integer", "exclusiveMinimum": -7, "exclusiveMaximum": 90, "multipleOf": 7},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}\"?$"},
    {"enum": ["a\nb", "尺", 3, None, {"k": [1]}], "title": "Notes are allowed", "x-order": 1},
    {"type": "array", "prefixItems": [{"const": 1}, WORD], "items": {"type": "boolean"}, "maxItems": 4},
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3, "uniqueItems": False},
    {"oneOf": [WORD, {"type": "null"}]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {
        "type": "object",
        "patternProperties": {"^[ab]$": WORD},
        "additionalProperties": False,
        "minProperties": 1,
    },
    {
        "type": "object",
        "properties": {"not": WORD, "format": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/a~1b"}]}},
        "required": ["not", "format"],
        "additionalProperties": False,
        "$defs": {"a/b": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}},
    },
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"const": 1}],
        "enum": [[1], [1, 2], [1, "a"], [2]],
        "additionalItems": {"type": "string"},
    },
    {"id": "draft4", "type": "integer", "format": "int8", "minimum": 125, "maximum": 2**63},
    {"anyOf": [{"anyOf": [{"not": {}}, {"type": "boolean"}]}, {"type": "null"}]},
    {"type": "string", "maxLength": 4, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
    {"type": "string", "maxLength": 6, "pattern": r"^(?!\.)(?!.*\.\.)(?=.*b)[ab.]*@a$"},
    {"type": "string", "format": "starts_with", "pattern": "^a.*", "maxLength": 3},
    {"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True, "minItems": 2},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": WORD},
    {"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": WORD, "maxProperties": 2},
    {"type": "object", "properties": {"a": WORD, "b": {"not": {}}}, "unevaluatedProperties": False},
    {
        "oneOf": [
            {"type": "object", "properties": {"k": {"const": k}}, "additionalProperties": False}
            for k in (1, 2)
        ]
    },
    *({"type": "string", "format": name} for name in ("date", "ipv4", "ipv6", "uuid")),
]


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def allows(schema, text):
    frontend = tiny_frontend("llama")
    prepared = prepare(frontend, response_format=json_format(schema), max_tokens=len(text) + 5, temperature=0)
    choice = prepared.job.choices[0]
    try:
        choice.replay({"tokens": frontend.tokenizer.encode(text), "logprobs": []})
    except RequestError:
        return False
    return choice.finished


@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_answers_meet_the_schema(schema):
    frontend = tiny_frontend("llama")
    prepared = prepare(frontend, response_format=json_format(schema), n=12, max_tokens=1000)
    choices = respond(prepared, noise(frontend, favourites=['"', "}", "]"], strength=2))["choices"]
    finished = [choice for choice in choices if choice["finish_reason"] == "stop"]
    assert len(finished) >= 10
    for choice in finished:
        answer = json.loads(choice["message"]["content"])
        jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"const": 1}}}}, r"not \(at #/properties/a\)"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, "if"),
        ({"type": "string", "minlength": 3}, "minlength"),
        ({"type": "object", "requried": ["a"]}, "requried"),
        ({"type": "string", "choices": ["a"]}, "choices"),
        ({"type": "object", "total": {"type": "number"}}, "total"),
        ({"total": "the sum"}, "total"),
        ({"type": "string", "pattern": r"\ba*-"}, "word boundaries"),
        ({"type": "string", "contentEncoding": "base32"}, "contentEncoding"),
        ({"type": "string", "format": "regex"}, "format regex"),
        ({"type": "string", "format": "unknown"}, "format unknown"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        (
            {"properties": {"a": WORD, "b c": {"pattern": r"(a)\1"}}},
            r"at #/properties/b c\); write the pattern",
        ),
        (
            {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"oneOf": [WORD, WORD]}}},
            r"#/\$defs/a\); use anyOf",
        ),
        ({"type": "string", "pattern": "^(?=a)ab|c"}, "look-around"),
        ({"not": {}}, "allows no answer"),
        ({"$ref": "#"}, "no text"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"enum": [2**53 + 1]}, "2\\^53"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#/default", "default": {"uniqueItems": True}}, "#/default"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "[Uu]nsatisfiable"),
        ({"type": "text"}, "text"),
        ({"properties": []}, "#/properties"),
        ({"format": []}, "#/format"),
        ({"enum": ["x" * 300_000]}, "250000"),
        ({"anyOf": [True] * 6000}, "5000"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_refused_by_name(schema, named):
    with pytest.raises(RequestError, match=named) as raised:
        prepare(tiny_frontend("llama"), response_format=json_format(schema))
    assert raised.value.param == "response_format"


def test_an_old_draft_does_not_turn_rules_off():
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [{"const": "a"}]}
    assert (allows(schema, '["a"]'), allows(schema, '["b"]')) == (True, False)


def test_dates_and_times_are_real_ones():
    years = ["0000", "0004", "1900", "2000", "2023", "2024"]
    for year, day in itertools.product(years, ["01-31", "02-28", "02-29", "04-31", "10-09", "12-31"]):
        try:
            real = bool(datetime.date.fromisoformat(f"{year}-{day}"))
        except ValueError:
            real = False
        assert allows({"format": "date"}, f'"{year}-{day}"') == real
        assert allows({"format": "date-time"}, f'"{year}-{day}T10:20:59.5+01:00"') == real
    assert not allows({"format": "date-time"}, '"2024-01-01T10:20:60Z"')
    assert (allows({"format": "time"}, '"10:20:59Z"'), allows({"format": "time"}, '"10:20:60Z"')) == (
        True,
        False,
    )


@pytest.mark.parametrize("depth", [1, 19])
def test_the_longest_chain_of_references_compiles_and_a_longer_one_is_refused(depth):
    def chain(length):
        links = {str(length): {"type": "null"}}
        for number in range(length):
            link = {"$ref": f"#/$defs/{number + 1}"}
            for _ in range(depth):
                link = {"properties": {"a": link}}
            links[str(number)] = link
        return {"$ref": "#/$defs/0", "$defs": links}

    length = MAX_REFERENCED_LEVELS // (depth + 1)
    assert allows(chain(length - 1), '{"a": {}}')
    with pytest.raises(RequestError, match="levels deep"):
        allows(chain(length), "{}")


def test_a_pydantic_model_with_a_tagged_union_is_enforced():
    class Sail(BaseModel):
        kind: Literal["sail"]
        since: datetime.date | None = None

    class Motor(BaseModel):
        kind: Literal["motor"]
        kilowatts: float = Field(gt=0)

    class Boat(BaseModel):
        drive: Sail | Motor = Field(discriminator="kind")

    assert allows(Boat.model_json_schema(), '{"drive": {"kind": "motor", "kilowatts": 1.5}}')
    assert not allows(Boat.model_json_schema(), '{"drive": {"kind": "motor", "kilowatts": 0}}')
    overlapping = json.loads(json.dumps(Boat.model_json_schema()).replace('"motor"', '"sail"'))
    with pytest.raises(RequestError, match="oneOf"):
        allows(overlapping, "{}")


def test_a_thousand_optional_properties_are_not_too_many():
    assert allows({"properties": {f"p{number}": WORD for number in range(1000)}}, '{"p999": "a"}')


def test_a_model_that_loves_whitespace_still_finishes():
    frontend = tiny_frontend("llama")
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    prepared = prepare(frontend, response_format=json_format(schema), max_tokens=200)
    choice = respond(prepared, noise(frontend, favourites=[" ", "\n", "\t"], strength=40))["choices"][0]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == ([1, 1], "stop")
    assert allows({"type": "object"}, json.dumps({"a": {"b": [1, {"c": None}]}}, indent=4))


def test_json_that_fills_the_limit_exactly_is_complete():
    frontend = tiny_frontend("llama")
    limit = len(frontend.tokenizer.encode('{"a": 1}'))
    for max_tokens, reason in [(limit, "stop"), (limit - 1, "length")]:
        prepared = prepare(frontend, response_format={"type": "json_object"}, max_tokens=max_tokens)
        assert respond(prepared, scripted(frontend, '{"a": 1}'))["choices"][0]["finish_reason"] == reason


def test_a_stop_string_inside_the_json_fails_the_request():
    frontend = tiny_frontend("llama")
    with pytest.raises(RequestError, match="stop string"):
        respond(
            prepare(frontend, response_format={"type": "json_object"}, stop="1"),
            scripted(frontend, '{"a": 1}'),
        )


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (WORD | {"nullable": True}, ["null", '"a"'], ["1"]),
        (WORD | {"nullable": False}, ['"a"'], ["null"]),
        ({"type": "string", "enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
        (
            {"allOf": [{"$ref": "#/$defs/a"}], "nullable": True, "$defs": {"a": WORD}},
            ["null", '"a"'],
            ["true"],
        ),
        ({"items": {"type": "integer", "format": "int32"}}, ["[2147483647]"], ["[2147483648]"]),
        ({"items": {"minimum": 1, "exclusiveMinimum": True, "maximum": 1e308}}, ["[1.5]"], ["[1]"]),
        (
            {"format": "uuid4"},
            ['"9f1c2a3b-0000-4000-8000-000000000000"'],
            ['"9f1c2a3b-0000-1000-8000-000000000000"'],
        ),
        ({"items": {"type": "integer", "gt": 1, "le": 3, "unit": "kg"}}, ["[2, 3]"], ["[1]", "[4]"]),
        ({"format": "zoneinfo"}, ['"Europe/Oslo"'], ['"Europe/Bergen"']),
        ({"format": "fraction"}, ['"-1/4"'], ['"1/0"']),
        ({"format": "base64url"}, ['"-_8="'], ['"+/8="']),
        ({"pattern": r"\bNo-\d+\b"}, ['"No-7"', '"see No-71."'], ['"aNo-7"', '"No-7a"']),
        ({"pattern": r"^(?!\s*$).+"}, ['" a"'], ['"  "']),
        (
            {"pattern": r"^[A-Z]{2}(?!00|01|9)\d{2}$"},
            ['"NO02"', '"NO10"'],
            ['"NO00"', '"NO01"', '"NO93"', '"NO1"'],
        ),
        ({"propertyNames": {"format": "date"}}, ['{"2024-02-29": 1}'], ['{"2023-02-29": 1}', '{"a": 1}']),
        (
            {"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": WORD}},
            ["null", '"a"'],
            ["true"],
        ),
        ({"contentEncoding": "base64"}, ['"YQ=="'], ['"YQ="']),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ['"-1.50"', '".5"'], ['""', '"-."', '"1a"']),
    ],
)
def test_what_other_dialects_mean_is_enforced(schema, allowed, refused):
    assert [text for text in allowed + refused if allows(schema, text)] == allowed


def test_a_tag_with_a_default_must_be_written():
    class Card(BaseModel):
        kind: Literal["card"] = "card"

    class Cash(BaseModel):
        kind: Literal["cash", "coins"] = "cash"

    class Payment(BaseModel):
        by: Card | Cash = Field(discriminator="kind")

    assert allows(Payment.model_json_schema(), '{"by": {"kind": "coins"}}')
    assert not allows(Payment.model_json_schema(), '{"by": {}}')


def test_tagged_unions_may_nest():
    class Card(BaseModel):
        kind: Literal["bank"]
        way: Literal["card"]

    class Wire(BaseModel):
        kind: Literal["bank"]
        way: Literal["wire"]

    class Cash(BaseModel):
        kind: Literal["cash"]

    class Payment(BaseModel):
        by: Annotated[Card | Wire, Field(discriminator="way")] | Cash = Field(discriminator="kind")

    assert allows(Payment.model_json_schema(), '{"by": {"kind": "bank", "way": "wire"}}')
    assert not allows(Payment.model_json_schema(), '{"by": {"kind": "bank"}}')


def test_the_schemas_of_real_clients_run():
    files = sorted(shared_path("inputs").glob("schema-*.jsonl"))
    assert files
    for file in files:
        assert prepare(tiny_frontend("llama"), **json.loads(file.read_text())["body"]).job.max_tokens == 16
