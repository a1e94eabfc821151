"""The `bptt` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from service.cli.terminal import CommandError, printable

app = typer.Typer(
    help="Send event streams; a recurrent network keeps learning from them and answers with forecasts and anomalies.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Host = Annotated[
    str | None, _option("Address to listen on; off loopback needs BPTT_API_TOKEN. [127.0.0.1]", "HOST", "--host")
]
Port = Annotated[int | None, _option("Port to listen on. [8000]", "N")]
DataDir = Annotated[Path | None, _option("Where to keep the data. [your user's data folder]", "DIR")]
Workers = Annotated[int | None, _option("Trainers to run. [one for two cores, at most 8]", "N")]
RedisUrl = Annotated[str | None, _option("An outside Redis. With a password, use BPTT_REDIS_URL instead.", "URL")]
RayAddress = Annotated[str | None, _option("A Ray head's host:port, or auto. [a private Ray]", "ADDRESS")]
Device = Annotated[str | None, _option("Where to train: auto, cpu or cuda. [auto]", "NAME")]
Url = Annotated[str | None, _option("The service. [BPTT_URL, or http://127.0.0.1:8000]", "URL", "--url")]
Spec = Annotated[str | None, _option("The model's spec, as JSON or a JSON file.", "JSON")]
Targets = Annotated[list[str] | None, _option("A column to forecast; repeat it for more.", "COLUMN", "--target")]
Covariates = Annotated[list[str] | None, _option("A column to read only; repeat it for more.", "COLUMN", "--covariate")]
FutureCovariates = Annotated[
    list[str] | None, _option("A column that is known ahead; repeat it for more.", "COLUMN", "--future-covariate")
]
Holidays = Annotated[str | None, _option("Whose public holidays matter, such as US or DE-BY.", "REGION")]
Horizon = Annotated[int | None, _option("Steps to forecast. [24]", "N")]
Plot = Annotated[Path | None, _option("Draw it in a .png, .svg or .pdf file.", "FILE")]


@app.command()
def serve(
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    workers: Workers = None,
    redis_url: RedisUrl = None,
    ray_address: RayAddress = None,
    device: Device = None,
) -> None:
    """Run the whole service in the foreground.

    Each option is also a variable, such as BPTT_PORT.
    """
    from service.cli import serve

    settings = serve.load_settings(
        host=host,
        port=port,
        data_dir=data_dir,
        workers=workers,
        redis_url=redis_url,
        ray_address=ray_address,
        device=device,
    )
    serve.hide_password("serve", settings, redis_url)
    serve.serve(settings)


@app.command()
def demo(
    host: Host = None,
    port: Port = None,
    data_dir: Annotated[Path | None, _option("Keep the data here. [a throwaway folder]", "DIR")] = None,
    url: Annotated[str | None, _option("Feed this running service instead of starting one.", "URL", "--url")] = None,
) -> None:
    """Run the service on generated streams, and watch it learn."""
    from service.cli import demo

    if url:
        demo.feed(url)
    else:
        demo.run(host, port, data_dir)


@app.command()
def send(
    file: Annotated[Path, typer.Argument(help="CSV, JSON, NDJSON, Parquet or xlsx; - is standard input.")],
    model: Annotated[str, _option("The model; it is created if it is new.", "NAME")],
    stream: Annotated[str | None, _option("The stream. [the stream column, or else the file's name]", "NAME")] = None,
    url: Url = None,
    spec: Spec = None,
    targets: Targets = None,
    covariates: Covariates = None,
    future_covariates: FutureCovariates = None,
    holidays: Holidays = None,
    horizon: Horizon = None,
    wait: Annotated[bool, typer.Option(help="Stay until every event is processed.")] = True,
    end_sequence: Annotated[bool, _option("Each stream in the file is complete.", None, "--end-sequence")] = False,
    epochs: Annotated[int, _option("Learn the streams so many times, as complete sequences.", "N")] = 1,
    again: Annotated[bool, _option("Send it even if this file was sent before.", None, "--again")] = False,
    new: Annotated[bool, _option("Its rows are new, however like earlier ones.", None, "--new")] = False,
    dry_run: Annotated[bool, _option("Only show how the file is read.", None, "--dry-run")] = False,
) -> None:
    """Upload a file in time order; run it again to resume."""
    from service.cli import send

    columns = {"targets": targets, "covariates": covariates, "future_covariates": future_covariates}
    fields = _spec_fields(spec, **columns, holidays=holidays, horizon=horizon)
    send.run(
        file,
        model,
        stream,
        url,
        fields,
        wait=wait,
        end_sequence=end_sequence,
        epochs=epochs,
        again=again,
        new=new,
        dry_run=dry_run,
    )


@app.command()
def forecast(
    model: str,
    stream: Annotated[str | None, typer.Argument(help="Without it, all streams in one table.")] = None,
    url: Url = None,
    csv: Annotated[bool, _option("Print CSV instead of a table.", None, "--csv")] = False,
    plot: Plot = None,
) -> None:
    """Show the newest forecast of a stream, or of all."""
    from service.cli import forecast

    forecast.run(model, stream, url, as_csv=csv, plot=plot)


@app.command()
def status(
    model: Annotated[str | None, typer.Argument(help="Show this model in full.")] = None,
    url: Url = None,
    as_json: Annotated[bool, _option("Print JSON instead of a table.", None, "--json")] = False,
) -> None:
    """Show the models and how well they are learning."""
    from service.cli import status

    status.run(model, url, as_json=as_json)


@app.command()
def anomalies(
    model: str,
    stream: Annotated[str | None, typer.Argument(help="Without it, those of all streams.")] = None,
    url: Url = None,
    only_open: Annotated[bool, _option("Only those whose incident goes on.", None, "--open")] = False,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show at most so many.")] = 50,
    as_json: Annotated[bool, _option("Print JSON instead of a table.", None, "--json")] = False,
) -> None:
    """Show recent anomalies, and when each ended."""
    from service.cli import oncall

    oncall.show_anomalies(model, stream, url, limit=limit, only_open=only_open, as_json=as_json)


@app.command()
def mute(
    model: str,
    start: Annotated[
        str | None, _option("A time, or a distance from now such as -30m. [now]", "TIME", "--from")
    ] = None,
    stop: Annotated[str | None, _option("A time, or a distance from now such as +2h.", "TIME", "--to")] = None,
    streams: Annotated[list[str] | None, _option("Repeat it for more. [all]", "NAME", "--stream")] = None,
    deleted: Annotated[str | None, _option("Delete this mute.", "ID", "--delete")] = None,
    url: Url = None,
) -> None:
    """Have some times neither alarm nor teach, and list the mutes."""
    from service.cli import oncall

    oncall.mute(model, start, stop, streams, deleted, url)


@app.command()
def backtest(
    file: Path,
    spec: Spec = None,
    targets: Targets = None,
    covariates: Covariates = None,
    future_covariates: FutureCovariates = None,
    holidays: Holidays = None,
    horizon: Horizon = None,
    plot: Plot = None,
) -> None:
    """Score the learner on a file against naive forecasts."""
    from service.cli.backtest import run

    columns = {"targets": targets, "covariates": covariates, "future_covariates": future_covariates}
    run(file, _spec_fields(spec, **columns, holidays=holidays, horizon=horizon), plot)


@app.command()
def gateway(host: Host = None, port: Port = None, redis_url: RedisUrl = None) -> None:
    """Run only the HTTP gateway, on an outside Redis."""
    from service.cli import serve

    settings = serve.load_settings(host=host, port=port, redis_url=redis_url)
    serve.hide_password("gateway", settings, redis_url)
    serve.serve_gateway(settings)


@app.command("workers")
def run_workers(
    workers: Workers = None, redis_url: RedisUrl = None, ray_address: RayAddress = None, device: Device = None
) -> None:
    """Run only trainers, on an outside Redis.

    With --ray-address host:port, this machine joins that Ray cluster as a node and trains there. With
    --ray-address auto, on a machine that is already a node, the trainers spread over the cluster.
    """
    from service.cli import serve

    settings = serve.load_settings(workers=workers, redis_url=redis_url, ray_address=ray_address, device=device)
    serve.hide_password("workers", settings, redis_url)
    serve.serve_workers(settings)


@app.command()
def ray_head(
    host: Annotated[
        str, typer.Option("--host", envvar="BPTT_RAY_HOST", help="How the others reach this machine.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="BPTT_RAY_PORT", min=1, max=65_535)] = 6380,
) -> None:
    """Run the head of a Ray cluster for `bptt workers` to join."""
    from service.cli import serve

    serve.serve_ray_head(host, port)


def _spec_fields(spec: str | None, **flags: Any) -> dict[str, Any]:
    fields: Any = {}
    if spec:
        try:
            fields = json.loads(spec if spec.lstrip().startswith("{") else Path(spec).read_bytes())
        except ValueError as error:
            raise CommandError(f"--spec is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise CommandError('--spec must be a JSON object, such as {"horizon": 48}.')
    return fields | {name: value for name, value in flags.items() if value not in (None, [])}


def _explain(error: Exception) -> str | None:
    """One line for a failure that the user can mend; None for a fault of ours, which keeps its traceback."""
    import bptt_client
    from bptt_engine.errors import BpttError
    from workers.supervisor import StartError

    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, CommandError | StartError | BpttError | bptt_client.BpttError) else None


def _drop_service_links() -> None:
    """For a Service named `bptt`, Kubernetes sets `BPTT_PORT=tcp://10.0.0.1:8000`. That is no setting of ours."""
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"BPTT_(\w+_)?PORT", name) and re.match(r"(tcp|udp|sctp)://", value):
            del os.environ[name]


def main() -> None:
    _drop_service_links()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="bptt", standalone_mode=False))
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
    except typer.TyperException as error:
        message, code = f"{getattr(error, 'format_message', error.__str__)()} See --help.", 2
    except Exception as error:
        if (explanation := _explain(error)) is None:
            raise
        message, code = explanation, 1
    print(f"bptt: {printable(message)}", file=sys.stderr)
    sys.exit(code)


if __name__ == "__main__":
    main()
