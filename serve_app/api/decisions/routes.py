"""The route of System One."""

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from serve_app.api.decisions import schema
from serve_app.api.decisions.reply import answer_of
from serve_app.api.decisions.request import Wording
from serve_app.api.http.body import documented, read_body_with_parts
from serve_app.api.http.context import CurrentContext
from serve_app.gemma.prompt.decisions import Content, Question
from serve_app.utils import thread_pool

router = APIRouter()
SCHEMAS = [schema.SystemOneRequest]


@router.post("/v1/systemone", openapi_extra=documented(schema.SystemOneRequest))
async def system_one(context: CurrentContext) -> Response:
    service = context.service
    stats = context.new_stats()
    origins = service.settings.cors_allow_origins
    request, parts = await read_body_with_parts(context.request, schema.SystemOneRequest, origins)
    caller = await context.admit(request)
    asked = {name: each for name, each in request.questions.items() if isinstance(each, schema.Asked)}

    def translate() -> tuple[Content, list[Question]]:
        wording = Wording(request.assets, parts)
        questions = [wording.question(each) for each in asked.values()]
        return wording.state(request), questions

    state, questions = await thread_pool.run(translate)
    verdicts = await service.generator.decider.decide(state, questions, caller, stats)
    by_name = dict(zip(asked, verdicts, strict=True))
    return JSONResponse(
        {
            "model": context.model_name("diffusion"),
            "answers": {name: answer_of(asked[name], verdict) for name, verdict in by_name.items()},
            "usage": {"input_tokens": stats.prompt_tokens, "output_tokens": stats.completion_tokens},
            "diagnostics": {"label_mass": {name: verdict.label_mass for name, verdict in by_name.items()}},
            "timings": stats.timings,
        }
    )
