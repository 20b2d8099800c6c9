"""The `quantization` setting, against the table of weight formats."""

import pytest
from pydantic import ValidationError

from serve_app.checkpoints.formats import FORMATS, SETTING_FORMATS
from serve_app.settings.schema import Settings


@pytest.mark.parametrize("format", SETTING_FORMATS)
def test_the_setting_takes_each_format_that_loading_can_make(format):
    assert Settings(quantization=format).quantization == format


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in SETTING_FORMATS])
def test_the_setting_refuses_the_others(format):
    with pytest.raises(ValidationError):
        Settings(quantization=format)
