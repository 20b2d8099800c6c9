"""Inputs for the canvases' sampler."""

import torch

from serve_app.engine.kernels.sampler import SamplingMetadata
from serve_app.engine.kernels.sampler_check import tensors_for


def sampling_metadata(scheduled_temperatures, **given):
    """Each of `given` is one value, or one for each row. The other fields are off."""
    tensors = tensors_for(SamplingMetadata, [{}] * len(scheduled_temperatures), scheduled_temperatures.device)
    tensors["scheduled_temperatures"] = scheduled_temperatures
    for name, values in given.items():
        tensors[name].copy_(torch.as_tensor(values))
    return SamplingMetadata(**tensors)
