"""Short chat templates with the markup of Qwen's and GLM's."""

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
_VALUE = "{{ value if value is string else value | tojson }}"


def _chatml(call: str) -> str:
    return (
        "{% if tools %}{{ '<|im_start|>system\\n' }}" + _TOOLS + "{{ '<|im_end|>\\n' }}{% endif %}"
        "{% for message in messages %}"
        "{% if message.role == 'tool' %}"
        "{{ '<|im_start|>user\\n<tool_response>\\n' + message.content + '\\n</tool_response>' }}"
        "{% else %}{{ '<|im_start|>' + message.role + '\\n' + message.content }}{% endif %}"
        "{% for call in message.tool_calls %}{{ '\\n<tool_call>\\n' }}"
        + call
        + "{{ '\\n</tool_call>' }}{% endfor %}"
        "{{ '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
        "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
    )


QWEN3 = _chatml('{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}')
QWEN35 = _chatml(
    "{{ '<function=' + call.function.name + '>\\n' }}"
    "{% for key, value in call.function.arguments.items() %}"
    "{{ '<parameter=' + key + '>\\n' }}" + _VALUE + "{{ '\\n</parameter>\\n' }}"
    "{% endfor %}</function>"
)
GLM = (
    "[gMASK]<sop>{% if tools %}<|system|>" + _TOOLS + "{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}<|observation|><tool_response>{{ message.content }}</tool_response>"
    "{% else %}<|{{ message.role }}|>{{ message.content }}{% endif %}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key><arg_value>" + _VALUE + "</arg_value>"
    "{% endfor %}</tool_call>{% endfor %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>"
    "{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
