"""The markers and fixed texts that DeepSeek's models were trained with, and how V4 and V4.1 differ."""

from dataclasses import dataclass

from haloq.worker.frontend.tokenizer import Marker

BOS = Marker("<｜begin▁of▁sentence｜>")
EOS = Marker("<｜end▁of▁sentence｜>")
SYSTEM = Marker("<｜System｜>")
USER = Marker("<｜User｜>")
ASSISTANT = Marker("<｜Assistant｜>")
REMINDER = Marker("<｜latest_reminder｜>")
THINK = Marker("<think>")
END_THINK = Marker("</think>")
DSML = Marker("｜DSML｜")
GROUNDING = [Marker(f"<｜{end}{name}｜>") for name in ("ref", "box", "point", "polygon") for end in ("", "/")]
MARKERS = [BOS, EOS, SYSTEM, USER, ASSISTANT, REMINDER, THINK, END_THINK, DSML, *GROUNDING]


@dataclass(frozen=True)
class Version:
    """The three tag names follow the DSML marker."""

    is_v4: bool
    calls: str
    invoke: str
    parameter: str
    is_1017: bool = False


VERSIONS = {
    "deepseek41": Version(False, " calls", " invoke", " parameter"),
    "deepseek4": Version(True, "tool_calls", "invoke", "parameter"),
}

EFFORT = "Reasoning Effort: {level} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
V4_EFFORTS = {
    50: "",
    75: (
        "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
        "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the "
        "root cause, rigorously stress-testing your logic against all potential paths, edge cases, and "
        "adversarial scenarios.\n"
        "Explicitly write out your entire deliberation process, documenting every intermediate step, "
        "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
        "unchecked.\n\n"
    ),
    100: (
        "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
        "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively "
        "decompose the problem into its most fundamental components, trace every causal chain to its root, "
        "and resolve the underlying cause rather than any surface symptom.\n"
        "Do not stop reasoning until you have independently verified the solution from multiple angles and "
        "are certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
    ),
}

BEFORE_SCHEMA = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
V4_JSON_OBJECT = (
    "You are a helpful assistant designed to output JSON.\n"
    "## Response Format:\n\nReply with JSON object ONLY."
)

BEFORE_TOOLS = """\
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \
"<｜DSML｜{calls}>" block like the following:

<｜DSML｜{calls}>
<｜DSML｜{invoke} name="$TOOL_NAME">
<｜DSML｜{parameter} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜{parameter}>
...
</｜DSML｜{invoke}>
<｜DSML｜{invoke} name="$TOOL_NAME2">
...
</｜DSML｜{invoke}>
</｜DSML｜{calls}>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, \
booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside \
<think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
AFTER_TOOLS = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
)
