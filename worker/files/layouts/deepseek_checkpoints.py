"""Tells V4.1's two checkpoints apart. They have the same sizes and tokenizer, so only names can."""

import re

from haloq.worker.files.gguf import GgufFile

REVISION_1017 = "1bae0e1088993b9b82de08f59de5be5a34e42170"
_SEPTEMBER_REVISIONS = ("df42c109", "314113f8")
_NAMING_KEY = re.compile(
    r"general\.(name|basename|finetune|version|(source\.|base_model\.\d+\.)(name|version|url|repo_url))"
)
_1017 = re.compile(r"(?<![^\W_])1017(?![^\W_])")


def key_naming_1017(gguf: GgufFile) -> str | None:
    """The file's own name does not count: renaming a file must not change its answers."""
    if gguf.architecture != "deepseek41":
        return None
    revision = str(gguf.metadata.get("general.source.revision"))
    if revision.startswith(_SEPTEMBER_REVISIONS):
        return None
    if revision.startswith(REVISION_1017[:8]):
        return "general.source.revision"
    naming = (key for key in gguf.metadata if _NAMING_KEY.fullmatch(key))
    return next((key for key in naming if _1017.search(str(gguf.metadata[key]))), None)
