"""Each request's share of a pass: first as tensors that the device has still to fill, and then on the host."""

from collections.abc import Collection, Sequence

from torch import Tensor

from serve_app.engine.graphs import PassOutput
from serve_app.engine.kernels.causal_sampler import FAILED
from serve_app.engine.model.step import CanvasOutput, PendingOutput, StepOutput
from serve_app.engine.model.transfer import Download
from serve_app.engine.packing import Span
from serve_app.engine.scheduling.output import ScheduledRequest
from serve_app.engine.scheduling.request import Request


class PassResults:
    def __init__(self, output: PassOutput, placed: Sequence[tuple[ScheduledRequest, Span, slice]]) -> None:
        self.pending: dict[Request, PendingOutput] = {}  # of each request that predicts
        self.prompt_rows: dict[Request, Tensor] = {}  # of each whose prompt is being scored
        self._hidden: dict[Request, Tensor] = {}
        self._canvas_rows: dict[Request, slice] = {}
        self._draws: dict[Request, slice] = {}
        summary = output.sampled.summary if output.sampled else None
        self._download = Download([summary, output.drawn], output.hidden.device)
        drawn = 0
        for item, span, rows in placed:
            request = item.request
            if span.canvas and output.sampled:
                self._hidden[request] = output.hidden[rows]
                self._canvas_rows[request] = rows
                self.pending[request] = PendingOutput(state=output.sampled.state[rows])
                continue
            if request.wanted_row is not None:
                self.prompt_rows[request] = output.hidden[rows.start : rows.start + item.encode]
            if item.predict and request not in self.pending:
                self._hidden[request] = output.hidden[rows.start + item.encode - 1 : rows.stop]
                self.pending[request] = PendingOutput()
            if span.draw and output.drawn is not None:
                self._draws[request] = slice(drawn, drawn + span.draw_count)
                self.pending[request] = PendingOutput(token=output.drawn[0, drawn : drawn + 1])
                drawn += span.draw_count

    def discard(self, request: Request) -> None:
        self.pending.pop(request, None)
        self.prompt_rows.pop(request, None)

    def read(self, followed: Collection[Request] = ()) -> dict[Request, StepOutput]:
        """The pass's one host sync. The next steps of those in `followed` are queued already."""
        summary, drawn = self._download.wait()
        outputs = {}
        for request, pending in self.pending.items():
            hidden = self._hidden[request]
            is_followed = request in followed
            if pending.state:
                best, confidence, entropy, accepted = summary[:, self._canvas_rows[request]]
                canvas = CanvasOutput(best, confidence, entropy, accepted, pending.state)
                outputs[request] = StepOutput(hidden, canvas, is_followed=is_followed)
            elif request in self._draws:
                tokens, unmasked = drawn[:, self._draws[request]]
                tokens[unmasked == FAILED] = FAILED
                outputs[request] = StepOutput(hidden, None, tokens.tolist(), unmasked.tolist(), is_followed)
            else:
                outputs[request] = StepOutput(hidden)
        return outputs
