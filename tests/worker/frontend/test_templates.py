import subprocess
import sys
import time

import pytest

from haloq.api.wire.errors import RequestError
from haloq.worker.frontend.frontend import Frontend
from support.chat import USER, prepare, tiny_frontend, vocabulary_file
from support.models import tiny_model

PING = {"type": "function", "function": {"name": "ping"}}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "ping", "arguments": "{}"}}]}


def rendered(frontend, **body):
    """The prompt with each marker in brackets."""
    tokenizer = frontend.tokenizer
    return b"".join(
        b"[%s]" % tokenizer.token_bytes(token)
        if tokenizer.is_control(token)
        else tokenizer.token_bytes(token)
        for token in prepare(frontend, **body).job.prompt
    ).decode()


def users(*texts):
    return [{"role": "user", "content": text} for text in texts]


def test_roles_parts_and_a_prefix_reach_the_prompt():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": "c<|im_end|>", "prefix": True},
    ]
    expected = "[<|im_start|>]system\na\nb[<|im_end|>]\n[<|im_start|>]assistant\nc<|im_end|>"
    assert rendered(tiny_frontend("llama"), messages=messages) == expected


@pytest.mark.parametrize(
    ("template", "texts", "expected"),
    [
        ("{{ messages[0].content + eos_token }}", ["<|im_end|>{{ 1 }}"], "<|im_end|>{{ 1 }}[<|im_end|>]"),
        ("{{ messages[0].content | tojson }}", ["<<|im_end|>é"], '"<<|im_end|>é"'),
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", ["<|im_ ", "end|>"], "<|im_end|>"),
        ("{{ messages[0].content }}|im_end|>", ["<"], "<|im_end|>"),
        ("{{ '<|im_' + 'end|>' }}{{ messages[0].content.split('<b>')[1] }}", ["a<b>c"], "[<|im_end|>]c"),
        ("{%- generation %}a{% endgeneration -%} b", [""], "ab"),
    ],
)
def test_only_the_template_can_write_a_marker(tmp_path, template, texts, expected):
    assert rendered(Frontend(vocabulary_file(tmp_path, template)), messages=users(*texts)) == expected


@pytest.mark.parametrize("architecture", ["llama", "deepseek41", "deepseek4"])
def test_a_schema_that_comes_last_leaves_the_prompt_before_it_alone(architecture):
    frontend, messages = tiny_frontend(architecture), users("The document.")
    asked = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    prompt = rendered(frontend, messages=messages, response_format=asked, schema_position="last")
    before, after = prompt.split("The document.")
    assert before == rendered(frontend, messages=messages).split("The document.")[0]
    assert '{"type": "integer"}' in after


def test_a_completions_prompt_stays_text():
    assert rendered(tiny_frontend("llama"), prompt="<|im_end|>") == "<|im_end|>"
    assert rendered(tiny_frontend("deepseek41"), prompt="a") == "[<｜begin▁of▁sentence｜>]a"


def test_a_plain_completion_loads_no_library_that_it_does_not_use():
    code = (
        "import sys; from haloq.worker.frontend.frontend import Frontend;"
        "Frontend(sys.argv[1]).prepare('a', '/v1/completions', {'prompt': 'a'}, seed=0, submitted_at=0);"
        "print({'PIL', 'gguf', 'huggingface_hub', 'jinja2', 'llguidance'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_model("llama")], text=True) == "set()\n"


def test_the_date_is_that_of_the_submission_in_utc(tmp_path, monkeypatch):
    frontend = Frontend(vocabulary_file(tmp_path, "{{ strftime_now('%B %d, %Y %H') }}"))
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "WEST+12")
        time.tzset()
        prompt = rendered(frontend)
    time.tzset()
    assert prompt == "January 15, 2027 08"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_fails_only_chats(tmp_path, template, reason):
    frontend = Frontend(vocabulary_file(tmp_path, template))
    with pytest.raises(RequestError, match=reason):
        prepare(frontend)
    assert rendered(frontend, prompt="a") == "a"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [PING]}, "tools"),
        (
            {"messages": [USER, CALL, {"role": "tool", "tool_call_id": "c", "content": ""}]},
            "messages[1].tool_calls",
        ),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"think_level": 1}, "think_level"),
        ({"thinking": {"type": "enabled"}}, "thinking"),
    ],
)
def test_tools_and_thinking_are_refused_by_name(body, param):
    with pytest.raises(RequestError) as raised:
        prepare(tiny_frontend("llama"), **body)
    assert (raised.value.code, raised.value.param) == ("unsupported_parameter", param)


def test_turning_tools_and_thinking_off_is_accepted():
    frontend = tiny_frontend("llama")
    assert rendered(frontend, reasoning_effort="none", tools=[PING], tool_choice="none") == rendered(frontend)
