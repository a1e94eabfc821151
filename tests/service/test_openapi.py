"""Generated requests against the OpenAPI document: none may get a 500, or an answer that it does not describe."""

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.service.harness import ok
from tests.support.series import hours, wave
from tests.workers.harness import training

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


def fuzz(http, operation):
    @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]), st.integers(0, 3))
    def check(case, unknown):
        if unknown < 3:
            case.path_parameters.update({name: name for name in case.path_parameters if name != "id"})
        if case.method == "POST" and isinstance(case.query, dict):
            case.query["timeout_seconds"] = 0
        case.call_and_validate(base_url=str(http.base_url), checks=CHECKS, proxies={"http": ""})

    check()


def test_no_request_breaks_the_gateway(http, store):
    with training(store.url, make_engine=None):
        http.learn("model", "stream", {"time": hours(200), "load": wave(200)})
    schema = schemathesis.openapi.from_dict(ok(http.get("/openapi.json")))
    operations = [result.ok() for result in schema.get_all_operations() if result.ok().path.startswith("/v1/")]
    assert len(operations) >= 19
    for operation in sorted(operations, key=lambda operation: (operation.method == "delete", -len(operation.path))):
        fuzz(http, operation)
