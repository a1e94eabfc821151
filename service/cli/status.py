"""`bptt status`."""

import json
from typing import Any

from bptt_client import Client
from service.cli.terminal import RETRY_SECONDS, cell, print_table

COLUMNS = {
    "name": "model",
    "status": "status",
    "streams": "streams",
    "events_processed": "processed",
    "backlog": "backlog",
    "updates": "updates",
    "loss": "loss",
    "skill": "skill",
    "coverage": "coverage",
}


def run(model: str | None, url: str | None, *, as_json: bool) -> None:
    with Client(url, retry_seconds=RETRY_SECONDS) as client:
        models = client.models() if model is None else [client.status(model)]
        if as_json:
            print(json.dumps(models if model is None else models[0], indent=2))
        elif not models:
            print(f"{client.url} has no models yet. To begin: bptt send FILE --model NAME")
        else:
            print_table(list(COLUMNS.values()), ([status.get(field) for field in COLUMNS] for status in models))
            if model is not None:
                _print_details(models[0], client.gradients(model))


def _print_details(status: dict[str, Any], gradients: dict[str, Any]) -> None:
    print()
    for role in ("targets", "covariates", "future_covariates", "outcomes"):
        if names := status["spec"][role]:
            print(f"{role}: {cell(', '.join(names))}")
    print(f"gradients: norm {cell(gradients['norm'])}, {cell(gradients['diagnosis'])}. {cell(gradients['advice'])}")
    for dropped in status.get("dropped", []):
        print(f"dropped: {cell(dropped['events'])} events. {cell(dropped['detail'])}")
    for entry in status.get("set_aside", []):
        print(f"set aside: {cell(entry['events'])} events, after {cell(entry['error'])}")
