"""The form that an answer must have, in OpenAI's spelling and in vLLM's two."""

import json
import re
from typing import Annotated, Any, Literal

from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import Field

from serve_app.api.shared.request_model import RequestModel, string_as
from serve_app.api.shared.translation import answer_schema, refuse_fields
from serve_app.conversation import Conversation, JsonObject, TextGrammar
from serve_app.errors import InvalidRequest
from serve_app.utils.unicode import BYTE_ORDER_MARK, plain_text


def _parsed(text: str) -> Any:
    try:
        return json.loads(text.removeprefix(BYTE_ORDER_MARK))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


# A Lark grammar has a rule `start:`, perhaps with modifiers and a priority. GBNF would write it as `start ::=`.
_LARK_START = re.compile(r"^[ \t]*(?:%llguidance\b|[?!]{0,2}start(?:\.-?\d+)?[ \t]*:(?!:=))", re.MULTILINE)
_ANY_OBJECT = {"type": "object"}
Schema = Annotated[JsonObject, string_as(_parsed)]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class JsonSchemaFormat(RequestModel):
    schema_: JsonObject | None = Field(None, alias="schema")
    description: str | None = None


class ResponseFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(RequestModel):
    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: Any = None  # refused


class AnswerForm(RequestModel):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    structural_tag: Any = None  # refused

    @property
    def form(self) -> Conversation:
        """A conversation that has the answer's form, and no messages yet."""
        refuse_fields(structural_tag=self.structural_tag or self.structured_outputs.structural_tag)
        schemas = self._schemas()
        grammars = self._grammars()
        forms = [*schemas, *grammars]
        if any(each != forms[0] for each in forms):
            names = "response_format, structured_outputs and the guided_ fields"
            raise InvalidRequest(f"{names} may give only one form of answer.", "structured_outputs")
        if schemas:
            return Conversation([], answer_schema=schemas[0])
        if grammars:
            return Conversation([], answer_grammar=grammars[0])
        return Conversation([])

    def _schemas(self) -> list[JsonObject]:
        inner = self.response_format.json_schema or self.response_format
        openai = answer_schema(self.response_format.type, inner.schema_, inner.description, "response_format")
        schemas = [each for each in (openai, self.structured_outputs.json_, self.guided_json) if each is not None]
        if self.structured_outputs.json_object:
            schemas.append(_ANY_OBJECT)
        # Gateways ask for any object beside a real schema, and then the real one counts.
        specific = [each for each in schemas if each != _ANY_OBJECT]
        return specific or schemas

    def _grammars(self) -> list[TextGrammar]:
        given = self.structured_outputs
        grammars = [TextGrammar("regex", each) for each in (given.regex, self.guided_regex) if each is not None]
        grammars += [_one_of(each) for each in (given.choice, self.guided_choice) if each]
        grammars += [_lark(each) for each in (given.grammar, self.guided_grammar) if each is not None]
        return grammars


def _one_of(choices: list[str]) -> TextGrammar:
    alternatives = " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
    return TextGrammar("lark", f"start: CHOICE\nCHOICE: {alternatives}")


def _lark(grammar: str) -> TextGrammar:
    grammar = plain_text(grammar)
    if _LARK_START.search(grammar):
        return TextGrammar("lark", grammar)
    try:
        return TextGrammar("lark", gbnf_to_lark(grammar))
    except Exception as error:  # The converter raises no narrower kind.
        message = f"The grammar is neither Lark nor GBNF: {str(error)[:200]}"
        raise InvalidRequest(message, "structured_outputs") from None
