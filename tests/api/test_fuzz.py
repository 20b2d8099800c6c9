"""schemathesis, on our own OpenAPI document."""

import schemathesis
from hypothesis import Phase, given, settings
from schemathesis import GenerationMode


def test_no_request_gives_a_500(server):
    document = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = set()
    for operation in (result.ok() for result in document.get_all_operations()):
        for mode in GenerationMode if operation.method == "post" else [GenerationMode.POSITIVE]:

            @settings(max_examples=12, phases=[Phase.generate])
            @given(operation.as_strategy(generation_mode=mode))
            def check(case):
                response = case.call(base_url=server.url, timeout=60)
                statuses.add(response.status_code)
                assert response.status_code < 500, (case.path, case.body, response.text)
                assert "Internal error" not in response.text

            check()
    assert {200, 400, 404} <= statuses
