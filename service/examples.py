"""What the API reference fills its forms with. Each example works as it stands, and all fit one model."""

from typing import Any

from bptt_engine.spec import ModelSpec

NAMES = {"model": "example", "stream": "north"}

BODIES: dict[str, dict[str, Any]] = {
    "create_model": {"application/json": {"targets": ["load"], "interval": "1h", "horizon": 24}},
    "change_model": {"application/json": {"anomaly_threshold": ModelSpec().anomaly_threshold}},
    "post_stream_events": {
        "application/json": {"time": ["2026-01-01T00:00:00Z", "2026-01-01T01:00:00Z"], "load": [30.1, 30.9]},
        "text/csv": "time,load\n2026-01-01T02:00:00Z,31.4\n2026-01-01T03:00:00Z,31.2\n",
        "application/x-ndjson": (
            '{"time": "2026-01-01T04:00:00Z", "load": 32.6}\n{"time": "2026-01-01T05:00:00Z", "load": 35.3}\n'
        ),
    },
    "post_events": {
        "application/json": [
            {"stream": "east", "time": "2026-01-01T00:00:00Z", "load": 18.2},
            {"stream": "west", "time": "2026-01-01T00:00:00Z", "load": 9.5},
        ],
        "text/csv": "stream,time,load\neast,2026-01-01T01:00:00Z,18.6\nwest,2026-01-01T01:00:00Z,9.1\n",
        "application/x-ndjson": (
            '{"stream": "east", "time": "2026-01-01T02:00:00Z", "load": 18.9}\n'
            '{"stream": "west", "time": "2026-01-01T02:00:00Z", "load": 9.3}\n'
        ),
    },
    "delete_streams": {"application/json": {"prefix": "session-"}},
    "add_mute": {"application/json": {"from": "2026-03-01T22:00:00Z", "to": "2026-03-01T23:30:00Z"}},
    "restore_snapshot": {"application/json": {"snapshot": "newest"}},
}
"""By operation and media type. Without one, the reference would invent a body from the schema's bounds."""
BODIES["predict"] = BODIES["post_events"]


def add_examples(document: dict[str, Any]) -> None:
    """Put the examples into an OpenAPI document."""
    for methods in document["paths"].values():
        for operation in methods.values():
            for parameter in operation.get("parameters", []):
                if parameter["in"] == "path" and parameter["name"] in NAMES:
                    parameter["example"] = NAMES[parameter["name"]]
            for media_type, body in BODIES.get(operation["operationId"], {}).items():
                operation["requestBody"]["content"][media_type]["example"] = body
