"""An attachment that cannot be shown is refused while it is new. Later a line stands for it, so that turns go on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from serve_app.conversation import Conversation, Image, Message, Part, Pdf, Text, ToolResult
from serve_app.errors import InvalidRequest
from serve_app.generation.images import ImageLoader
from serve_app.generation.pdfs import PdfReader, Reading
from serve_app.jobs import DecodedImage
from serve_app.utils import thread_pool

MAX_PDFS = 256  # of one conversation
_LONGEST_NAME = 200
_MISPLACED = "Images can be shown only in user messages and tool results."


async def load_attachments(
    conversation: Conversation, loader: ImageLoader, pdf_reader: PdfReader, owner: str
) -> tuple[Conversation, dict[Image, DecodedImage]]:
    """The conversation as the model will see it, and its images."""
    new = _just_attached(conversation.messages)
    for part in new:
        if isinstance(part, Text) and part.refusal:
            raise InvalidRequest(part.refusal, "messages")
    if conversation.pdfs:
        readings = await _read(conversation.pdfs, new, pdf_reader, owner)
        conversation = await thread_pool.run(_with_pages, conversation, readings)
    if not conversation.images:
        return conversation, {}
    conversation = await thread_pool.run(_with_lines, conversation, {})
    required = {part for part in new if isinstance(part, Image)}
    loaded, failures = await loader.try_to_load(conversation.images, required)
    if failures:
        conversation = await thread_pool.run(_with_lines, conversation, failures)
    return conversation, loaded


def _just_attached(messages: Sequence[Message]) -> Sequence[Part]:
    """What directly follows a tool's result comes from the tool, and the user could not take it back."""
    spoken = [message for message in messages if message.role != "system"]  # Agents add reminders after the user's.
    if spoken and spoken[-1].role == "user" and not any(each.role == "tool" for each in spoken[-2:]):
        return spoken[-1].parts
    return []


async def _read(pdfs: Sequence[Pdf], new: Sequence[Part], reader: PdfReader, owner: str) -> dict[Pdf, Reading]:
    """Newest first, so that a file that is refused costs no wait for the older ones."""
    readings = {}
    required = {part for part in new if isinstance(part, Pdf)}
    for count, pdf in enumerate(reversed(pdfs)):
        if count < MAX_PDFS:
            readings[pdf] = await reader.read(pdf.data, owner)
        else:
            readings[pdf] = Reading(problem=f"is one of too many: the model is shown only the latest {MAX_PDFS}")
        if readings[pdf].problem and pdf in required:
            raise InvalidRequest(_cause(pdf, readings[pdf]), "messages")
    return readings


def _with_pages(conversation: Conversation, readings: Mapping[Pdf, Reading]) -> Conversation:
    messages = [
        Message(message.role, [each for part in message.parts for each in _as_pages(part, readings)])
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


def _as_pages(part: Part, readings: Mapping[Pdf, Reading]) -> list[Part]:
    if isinstance(part, ToolResult) and part.pdfs:
        pages = ToolResult.of_parts([each for pdf in part.pdfs for each in _as_pages(pdf, readings)], None)
        value = f"{part.text}\n{pages.text}".lstrip("\n")
        return [replace(part, value=value, images=[*part.images, *pages.images], pdfs=())]
    if not isinstance(part, Pdf):
        return [part]
    if readings[part].problem:
        return [Text(f"[A file cannot be shown to you. The server says: {_cause(part, readings[part])}]")]
    return [Text(part.name), *readings[part].parts]


def _cause(pdf: Pdf, reading: Reading) -> str:
    return " ".join(filter(None, ["The PDF", pdf.name[:_LONGEST_NAME], f"{reading.problem}."]))


def _with_lines(conversation: Conversation, failures: Mapping[Image, str]) -> Conversation:
    """In place of the images that failed, and of those in turns where the model has never seen one."""
    messages = [
        Message(message.role, [_shown(part, message.role == "user", failures) for part in message.parts])
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


def _shown(part: Part, is_from_user: bool, failures: Mapping[Image, str]) -> Part:
    if isinstance(part, Image) and not is_from_user:
        return Text(_line(_MISPLACED))
    if isinstance(part, Image) and part in failures:
        return Text(_line(failures[part]))
    if isinstance(part, ToolResult) and any(image in failures for image in part.images):
        lines = [_line(failures[image]) for image in part.images if image in failures]
        images = [image for image in part.images if image not in failures]
        return replace(part, value="\n".join([part.text, *lines]).lstrip("\n"), images=images)
    return part


def _line(cause: str) -> str:
    return f"[An image cannot be shown to you. The server says: {cause}]"
