"""How many model replicas there are, within limits that can change while they run.

Serve's own limits are part of an application's config, where changing `args` restarts everything. So they are left wide
open, and this policy applies Easel's. It has the delays too, since Serve would apply its own to a change of limits.
"""

import json
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from ray.exceptions import RayError

from deployments import ray_internals

MOST_REPLICAS = 1000
POLICY = "deployments.scaling.ScalingPolicy"
_REREAD_S = 1


class ReplicaLimits(NamedTuple):
    least: int
    most: int

    def clamp(self, count: int) -> int:
        return min(max(count, self.least), self.most)


def limits_under(key: str, starting: Sequence[int]) -> ReplicaLimits:
    stored = ray_internals.recall(key)
    if stored:
        return ReplicaLimits(*json.loads(stored))
    return ReplicaLimits(*starting)


def set_limits(key: str, limits: ReplicaLimits) -> None:
    ray_internals.remember(key, json.dumps(limits).encode())


def policy_arguments(config: ray_internals.DeploymentConfig | None) -> Mapping[str, Any] | None:
    """From a deployment's config. None if a `deployments:` entry has replaced the policy."""
    if config is None or config.autoscaling_config is None:
        return None
    policy = config.autoscaling_config.policy
    if policy.policy_function != POLICY:
        return None
    return policy.policy_kwargs


def limits_of(config: ray_internals.DeploymentConfig) -> ReplicaLimits:
    if arguments := policy_arguments(config):
        return limits_under(arguments["key"], arguments["starting"])
    if scaling := config.autoscaling_config:
        return ReplicaLimits(scaling.min_replicas, scaling.max_replicas)
    return ReplicaLimits(config.num_replicas, config.num_replicas)


class StartWatch:
    """Whether replicas keep failing to start, after a deploy that succeeded. A policy is not told, and has to ask."""

    def __init__(self) -> None:
        self.is_failing = False
        self._answer: Future[bytes | None] | None = None
        self._asked_at = -math.inf

    def update(self, context: Any, now: float) -> None:
        """It never waits, since the controller could not answer meanwhile."""
        with suppress(RayError):
            if self._answer and self._answer.done():
                answer = self._answer
                self._answer = None
                status = ray_internals.status_in(answer.result())
                self.is_failing = status == ray_internals.DeploymentStatus("UNHEALTHY", "REPLICA_STARTUP_FAILED")
            elif not self._answer and now - self._asked_at >= _REREAD_S:
                self._asked_at = now
                controller = ray_internals.Controller.of(context.app_name, context.deployment_name)
                if controller:
                    self._answer = controller.ask_for_status()


class ExternalScalerWatch:
    """Whether the application has `external_scaler_enabled`, which may change without a new policy being made."""

    def __init__(self) -> None:
        self.is_off = False  # only once the controller has said so
        self._answer: Future[bool] | None = None
        self._asked_at = -math.inf

    def update(self, context: Any, now: float) -> None:
        if not self._answer and now - self._asked_at >= _REREAD_S:
            self._asked_at = now
            if controller := ray_internals.Controller.of(context.app_name, context.deployment_name):
                self._answer = controller.ask_about_external_scaler()
        if self._answer and self._answer.done():
            answer = self._answer
            self._answer = None
            with suppress(RayError):
                self.is_off = not answer.result()


class ScalingPolicy:
    """Runs in Serve's controller, ten times a second."""

    def __init__(
        self,
        key: str,
        starting: Sequence[int],
        upscale_delay_s: float,
        downscale_delay_s: float,
        outgoing: Sequence[str] = (),
        most_beside_outgoing: int = MOST_REPLICAS,
    ) -> None:
        self._key = key
        self._limits = ReplicaLimits(*starting)
        self._read_at = -math.inf
        self._delays = {1: upscale_delay_s, -1: downscale_delay_s}
        self._outgoing = set(outgoing)
        self._most_beside_outgoing = most_beside_outgoing
        self._direction = 0
        self._since = 0.0
        self._has_started = False
        self._starts = StartWatch()
        self._external_scaler = ExternalScalerWatch()
        self._decided: int | None = None

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        now = time.monotonic()
        if context.target_num_replicas != self._decided:  # An external scaler may have been turned on just now.
            self._external_scaler = ExternalScalerWatch()
        self._external_scaler.update(context, now)
        target = self._target(context, now) if self._external_scaler.is_off else context.target_num_replicas
        self._decided = target
        return target, {}

    def _target(self, context: Any, now: float) -> int:
        limits = self._limits_for(context, now)
        if self._has_failed_to_wake(context, limits, now):
            return 0
        current = limits.clamp(context.target_num_replicas)
        for_load = math.ceil(context.total_num_requests / context.config.target_ongoing_requests)
        wanted = limits.clamp(for_load) if context.current_num_replicas else current
        direction = (wanted > current) - (wanted < current)  # 1 is up, and -1 is down.
        if direction != self._direction:
            self._direction = direction
            self._since = now
        if not direction or now - self._since < self._delays[direction]:
            return current
        self._direction = 0
        return wanted

    def _has_failed_to_wake(self, context: Any, limits: ReplicaLimits, now: float) -> bool:
        """Serve gives up for good if no replica has started since the deploy. Wanting none for a moment resets that."""
        self._has_started |= bool(context.current_num_replicas)
        serve_tries_again = self._has_started and limits.least > 0
        is_asleep = not context.target_num_replicas and not self._starts.is_failing
        if context.current_num_replicas or serve_tries_again or is_asleep:
            self._starts = StartWatch()
        else:
            self._starts.update(context, now)
        return self._starts.is_failing

    def _limits_for(self, context: Any, now: float) -> ReplicaLimits:
        if now - self._read_at >= _REREAD_S:
            self._read_at = now
            with suppress(RayError):
                self._limits = limits_under(self._key, self._limits)
        share = context.capacity_adjusted_max_replicas / MOST_REPLICAS  # Serve's target_capacity
        least = math.ceil(share * self._limits.least)
        most = math.ceil(share * self._limits.most)
        # Serve stops an old replica only while more run than it wants. Wanting every GPU would stall the roll-out.
        if any(replica.unique_id in self._outgoing for replica in context.running_replicas):
            most = min(most, self._most_beside_outgoing)
        return ReplicaLimits(min(least, most), most)
