import itertools

import pytest

from haloq.api.wire.bodies import CHAT_URL, parse_body
from haloq.worker.files.hub import resolve_model
from haloq.worker.frontend.frontend import Frontend
from support.chat import SUBMITTED_AT, prepare, spelled, varied_texts
from support.models import GRANITE, SMOLLM


@pytest.fixture(scope="module", params=[SMOLLM, GRANITE])
def pair(request):
    transformers = pytest.importorskip("transformers")
    # This class reads the model's own tokenizer.json. For SmolLM2, AutoTokenizer builds GPT-2's rules
    # instead, and so loses the cut at digits that this file and llama.cpp both make.
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(request.param.removeprefix("hf:"))
    return Frontend(resolve_model(request.param, weights=False)), oracle


def test_texts_give_the_same_ids(pair):
    frontend, oracle = pair
    texts = [*varied_texts(3000), *(f"a {spelling}b" for spelling in frontend.tokenizer.markers)]
    for text in texts:
        assert frontend.tokenizer.encode(text) == oracle.encode(text, split_special_tokens=True), text


def test_every_token_decodes_alike(pair):
    frontend, oracle = pair
    for token in range(len(oracle)):
        assert frontend.tokenizer.decode([token]) == oracle.backend_tokenizer.decode([token], False)


def test_conversations_give_the_same_prompts(pair):
    frontend, oracle = pair
    texts = iter(varied_texts(1000))
    dated = oracle.chat_template.replace("strftime_now('%B %d, %Y')", "'January 15, 2027'")
    options = {"add_generation_prompt": True, "chat_template": dated}
    shapes = ["user", "system user", "user assistant user", "system user assistant user", "user system user"]
    for roles in itertools.islice(itertools.cycle(shapes), 300):
        messages = [{"role": role, "content": next(texts)} for role in roles.split()]
        expected = oracle.apply_chat_template(messages, **options)["input_ids"]
        assert prepare(frontend, messages=messages).job.prompt.tolist() == expected, messages
        segments = frontend.format.render(parse_body(CHAT_URL, {"messages": messages}), SUBMITTED_AT)
        assert spelled(segments) == oracle.apply_chat_template(messages, tokenize=False, **options)
