"""serve_config.yaml and docs/settings.md, written from the settings themselves so that they cannot drift."""

import json
import textwrap
from typing import Any

from serve_app.settings.configuration import PLAIN_VARIABLES
from serve_app.settings.schema import Settings

_CONFIG_FILE = """\
# Run with: serve run serve_config.yaml
#
# Each setting is a key under `args`, and a variable EASEL_<KEY>, which wins.
# Shell variables do not reach a Ray cluster that is already running. There, put settings
# in `args` or `runtime_env.env_vars`, or use `easel serve`, which carries them over.
# Any change to `args` replaces every replica. `easel scale` changes their number and restarts none.
# A `deployments:` entry replaces whole fields that Easel works out: see docs/scaling.md first.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 9999
logging_config:
  log_level: WARNING  # of Ray's own lines; Easel's appear at any level
  enable_access_log: false

applications:
  - name: easel
    route_prefix: /
    import_path: deployments.app:build
    runtime_env:
      env_vars:
        # Ray would log `args`, keys included, before it imports Easel. Easel turns logging on again.
        __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: logging.disable
    args:
"""
_SETTINGS_PAGE = """\
# Settings

<!-- Written by `make docs` from serve_app/settings/schema.py. -->

Each setting can be given in four ways. The first that is set wins, and the start-up log says which that was.

1. A flag of `easel serve`: `--set max_batch_size=16`.
2. A variable `EASEL_<KEY>`: `EASEL_MAX_BATCH_SIZE=16`. A list is comma-separated or JSON, and so is a mapping:
   `EASEL_ADAPTERS=sql=/loras/sql,legal=/loras/legal`.
3. The plain variable in the table, where there is one.
4. A key under `args` in `serve_config.yaml`. `easel config` prints that file.

Null and the empty string mean unset. An unknown key stops start-up, and so does a variable that is a near miss.

Shell variables do not reach a Ray cluster that is already running. There, use `args`, `runtime_env.env_vars` or
`easel serve`. The address is Ray's own setting: `http_options` in the file, or `--host` and `--port`.

| Setting | Default | Meaning |
|---|---|---|
"""


def config_file() -> str:
    entries = []
    for name, field in Settings.model_fields.items():
        comment = textwrap.fill(_meaning(field).replace("`", ""), 110, initial_indent="# ", subsequent_indent="# ")
        entries.append(textwrap.indent(f"{comment}\n{name}: {json.dumps(field.default)}\n", " " * 6))
    return _CONFIG_FILE + "\n".join(entries)


def settings_page() -> str:
    plain = {name: f" Also `{variable}`." for variable, name in PLAIN_VARIABLES.items()}
    rows = []
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
        rows.append(f"| `{name}` | {default} | {_meaning(field)}{plain.get(name, '')} |\n")
    return _SETTINGS_PAGE + "".join(rows)


def _meaning(field: Any) -> str:
    return " ".join(field.description.split())
