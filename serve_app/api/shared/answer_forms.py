"""The form that an answer must have, in OpenAI's spelling and in vLLM's two."""

import json
import re
from typing import Annotated, Any, Literal

from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import BeforeValidator, Field

from serve_app.api.shared.request_model import RequestModel
from serve_app.api.shared.translation import answer_schema, refuse_fields
from serve_app.conversation import Conversation, JsonObject, TextGrammar
from serve_app.errors import InvalidRequest


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value.removeprefix("\ufeff")) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


# A rule's name may have Lark's modifiers and a priority. GBNF may have a rule of this name too, but with `::=`.
_LARK_START = re.compile(r"^[ \t]*(?:%llguidance\b|[?!]{0,2}start(?:\.-?\d+)?[ \t]*:(?!:=))", re.MULTILINE)
_ANY_OBJECT = {"type": "object"}
Schema = Annotated[JsonObject, BeforeValidator(_parsed)]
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

    @property
    def form(self) -> Conversation:
        """Without messages."""
        given = self.structured_outputs
        inner = self.response_format.json_schema or self.response_format
        refuse_fields(structural_tag=given.structural_tag)
        openai = answer_schema(self.response_format.type, inner.schema_, inner.description, "response_format")
        schemas = [each for each in (openai, given.json_, self.guided_json) if each is not None]
        schemas += [_ANY_OBJECT] * given.json_object
        schemas = [each for each in schemas if each != _ANY_OBJECT] or schemas  # Gateways send it beside a schema.
        grammars = [TextGrammar("regex", each) for each in (given.regex, self.guided_regex) if each is not None]
        grammars += [_one_of(each) for each in (given.choice, self.guided_choice) if each]
        grammars += [_lark(each) for each in (given.grammar, self.guided_grammar) if each is not None]
        forms = [*schemas, *grammars]
        if any(each != forms[0] for each in forms):
            names = "response_format, structured_outputs and the guided_ fields"
            raise InvalidRequest(f"{names} may give only one form of answer.", "structured_outputs")
        return Conversation([], answer_schema=next(iter(schemas), None), answer_grammar=next(iter(grammars), None))


def _one_of(choices: list[str]) -> TextGrammar:
    return TextGrammar(
        "lark", f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(each, ensure_ascii=False) for each in choices)}"
    )


def _lark(grammar: str) -> TextGrammar:
    grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        return TextGrammar("lark", grammar if _LARK_START.search(grammar) else gbnf_to_lark(grammar))
    except Exception as error:  # The converter raises no narrower kind.
        raise InvalidRequest(
            f"The grammar is neither Lark nor GBNF: {str(error)[:200]}", "structured_outputs"
        ) from None
