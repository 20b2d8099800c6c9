from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.decisions import schema
from serve_app.api.decisions.request import Wording
from serve_app.api.http.body import documented, read_body_with_parts
from serve_app.api.http.context import CurrentContext
from serve_app.conversation import JsonObject
from serve_app.gemma.prompt.decisions import Content, Question
from serve_app.generation.decisions import Verdict
from serve_app.utils import thread_pool

router = APIRouter()
SCHEMAS = [schema.SystemOneRequest]


@router.post("/v1/systemone", openapi_extra=documented(schema.SystemOneRequest))
async def system_one(context: CurrentContext) -> Response:
    service = context.service
    stats = context.new_stats()
    origins = service.settings.cors_allow_origins
    request, parts = await read_body_with_parts(context.request, schema.SystemOneRequest, origins)
    asked = {name: each for name, each in request.questions.items() if isinstance(each, schema.Asked)}

    def word() -> tuple[Content, list[Question]]:
        wording = Wording(request.assets, parts)
        return wording.state(request), list(map(wording.question, asked.values()))

    state, questions = await thread_pool.run(word)
    verdicts = await service.generator.decider.decide(state, questions, request.model, context.caller(), stats)
    by_name = dict(zip(asked, verdicts, strict=True))
    return JSONResponse(
        {
            "model": service.name_for(request.model, "diffusion"),
            "answers": {name: _answer(asked[name], verdict) for name, verdict in by_name.items()},
            "usage": {"input_tokens": stats.prompt_tokens, "output_tokens": stats.completion_tokens},
            "diagnostics": {"label_mass": {name: verdict.label_mass for name, verdict in by_name.items()}},
            "timings": stats.timings,
        }
    )


def _answer(asked: schema.Asked, verdict: Verdict) -> JsonObject:
    if isinstance(asked, schema.Noul):
        return {"type": "noul", "noul": verdict.probabilities[0]}
    names = list(asked.criteria if isinstance(asked, schema.ChoiceQuestion) else map(str, range(len(asked.criteria))))
    probabilities = dict(zip(names, verdict.probabilities, strict=True))
    answer = {"type": asked.type, "confidence": verdict.confidence, "probabilities": probabilities}
    if isinstance(asked, schema.ChoiceQuestion):
        return answer | {"choice": max(names, key=probabilities.__getitem__)}
    expected = sum(level * probability for level, probability in enumerate(verdict.probabilities))
    return answer | {"score": expected, "legend": dict(zip(names, asked.criteria, strict=True))}
