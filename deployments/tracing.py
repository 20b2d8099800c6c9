"""Add a span with OpenTelemetry's names for generative AI to the trace that Ray is recording."""

import time

from opentelemetry import trace

from serve_app.api.http.context import RequestContext

_LONGEST_NAME = 256
_OPERATIONS = {"completions": "text_completion", "decisions": "generate_content"}  # The others are chats.
_FINISH_REASONS = {"calls": "tool_calls", "length": "length", "context": "length"}  # The others are stops.
_NANOSECONDS = 10**9


def record_span(context: RequestContext) -> None:
    """For a request that has just ended. It holds no prompt and no reply."""
    parent = trace.get_current_span().get_span_context()  # That span itself may have ended with the response.
    if context.requested_model is None or not parent.trace_flags.sampled:
        return
    operation = _OPERATIONS.get(context.protocol, "chat")
    model = context.model_name()
    elapsed = time.monotonic() - context.started
    span = trace.get_tracer("easel").start_span(
        f"{operation} {model}", start_time=time.time_ns() - int(elapsed * _NANOSECONDS)
    )
    span.set_attribute("gen_ai.operation.name", operation)
    span.set_attribute("gen_ai.provider.name", "easel")
    span.set_attribute("gen_ai.request.model", context.requested_model[:_LONGEST_NAME] or model)
    if context.reply_id:
        span.set_attribute("gen_ai.response.id", context.reply_id)
    if context.choice_stats:
        stats = context.stats
        reasons = [each.finish_reason for each in context.choice_stats if each.finish_reason]
        span.set_attribute("gen_ai.response.model", model)
        span.set_attribute("gen_ai.response.finish_reasons", [_FINISH_REASONS.get(each, "stop") for each in reasons])
        span.set_attribute("gen_ai.usage.input_tokens", stats.prompt_tokens)
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", stats.cached_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", stats.completion_tokens)
    if context.failure:
        span.set_attribute("error.type", context.failure.code or str(context.failure.status))
        span.set_status(trace.StatusCode.ERROR)
    span.end()
