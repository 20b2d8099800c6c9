"""Notice a checkpoint whose chat template asks for another format than ours."""

from jinja2.sandbox import ImmutableSandboxedEnvironment

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.conversation import Conversation, Message, Text
from serve_app.gemma.prompt.render import render
from serve_app.gemma.vocabulary import Control, Vocabulary

_PROBE = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi."), ("user", "Why is the sea salty?")]


def template_warning(checkpoint: Checkpoint, vocabulary: Vocabulary) -> str | None:
    if file := checkpoint.find("chat_template.jinja"):
        source: object = file.read_text("utf-8-sig")
    else:
        source = checkpoint.json("tokenizer_config.json").get("chat_template")
    if not isinstance(source, str):
        return None
    messages = [Message(role, [Text(text)]) for role, text in _PROBE]  # type: ignore[arg-type]
    ours = vocabulary.spell(render(Conversation(messages), vocabulary).tokens)
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        theirs = environment.from_string(source).render(
            messages=[{"role": role, "content": text} for role, text in _PROBE],
            bos_token=vocabulary.piece(vocabulary.id(Control.BOS)),
            add_generation_prompt=True,
        )
    except Exception as error:
        theirs = f"{type(error).__name__}: {error}"
    if theirs == ours:
        return None
    return (
        f"The checkpoint's chat template is not used, and it differs: it gives {theirs!r} where Easel gives {ours!r}."
    )
