"""The commands run in this process, through `main`, since a new one would take a second each."""

import csv
import io
import json
import random
from datetime import datetime, timedelta

import httpx
import polars as pl
import pytest

from service.cli import send
from service.cli.forecast import spreadsheet_cell
from service.cli.main import main
from tests.engine.tables.test_exports import range_answer
from tests.engine.test_planning import shop
from tests.support.series import assert_twins, wave
from tests.support.service import bptt


@pytest.fixture
def command(service, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BPTT_URL", service.url)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("BPTT_API_TOKEN", raising=False)
    monkeypatch.setattr(send, "PART_BYTES", 800)

    def run(*arguments, code=0, piped=""):
        monkeypatch.setattr("sys.argv", ["bptt", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        assert (stopped.value.code or 0) == code, output.err
        return output

    return run


@pytest.fixture
def after_post(monkeypatch):
    """Set `.hook` to a function of each POST's number and real answer."""
    real = httpx.HTTPTransport.handle_request

    class Posts:
        count, hook = 0, None

    def handle(transport, request):
        response = real(transport, request)
        if request.method == "POST" and Posts.hook:
            Posts.count += 1
            return Posts.hook(Posts.count) or response
        return response

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    return Posts


def write(path, values):
    path.write_text("y\n" + "".join(f"{value!r}\n" for value in values))
    return path


def actual(client, model, stream="s"):
    return client.scores(model, stream, limit=4000)["columns"]["y"]["actual"]


def interrupt_at(number):
    def hook(count):
        if count == number:
            raise KeyboardInterrupt

    return hook


def test_a_shuffled_local_file_is_sent_in_time_order(command, client, model, tmp_path):
    values = [round(value, 3) for value in wave(400)]
    times = [datetime(2026, 3, 1) + timedelta(hours=hour) for hour in range(400)]
    lines = [
        f"{time:%d.%m.%Y %H:%M};{value};ok\n".replace(f"{value}", f"{value}".replace(".", ","))
        for time, value in zip(times, values, strict=True)
    ]
    random.Random(0).shuffle(lines)
    (tmp_path / "north.csv").write_text("Zeit;y;Notiz\n" + "".join(lines))
    output = command("send", tmp_path / "north.csv", "--model", model, "--horizon", 6)
    assert "Sent 400 events" in output.out and "ignored: Notiz" in output.err
    client.send(f"{model} twin", "north", {"time": times, "y": values}, wait=True)
    assert actual(client, model, "north") == values
    assert client.scores(model, "north")["time"] == client.scores(f"{model} twin", "north")["time"]
    assert len(client.forecast(model, "north")["time"]) == 6


@pytest.mark.parametrize("stop", [1, 3])
def test_an_interrupted_upload_resumes_around_another_file(command, client, model, tmp_path, after_post, stop):
    """The part under way was stored, but its answer never came."""
    first, second = wave(500), wave(500, seed=1)
    sending = ("--model", model, "--stream", "s")
    client.create(model, learning=False)
    after_post.hook = interrupt_at(stop)
    command("send", write(tmp_path / "a.csv", first), *sending, code=130)
    stored = client.status(model)["events_accepted"]
    assert 0 < stored < 500
    command("send", write(tmp_path / "b.csv", second), *sending)
    command("send", tmp_path / "a.csv", *sending)
    assert actual(client, model) == first[:stored] + second + first[stored:]


def test_a_finished_file_is_sent_again_only_when_that_is_meant(command, client, model, tmp_path):
    values, file = wave(150), tmp_path / "s.csv"
    command("send", write(file, values), "--model", model)
    assert "already sent" in command("send", file, "--model", model).out
    assert actual(client, model) == values
    command("send", file, "--model", model, "--again")
    command("send", write(file, values), "--model", model)
    assert actual(client, model) == values * 3
    for deleted in ([model, "s"], [model]):
        client.delete(*deleted)
        command("send", file, "--model", model)
        assert actual(client, model) == values


def test_a_log_that_has_grown_adds_only_its_new_events(command, client, model, tmp_path):
    events = [f"step {row * row % 11}" + "!" * (row // 100) for row in range(1500)]
    lines = [f"{1_700_000_000 + row // 2},{event}\n" for row, event in enumerate(events)]
    for rows in (1220, 1500):
        (tmp_path / "s.csv").write_text("time,y\n" + "".join(lines[:rows]))
        output = command("send", tmp_path / "s.csv", "--model", model)
    assert "Sent 280 events" in output.out and "1,220 seen before" in output.out
    assert actual(client, model) == events


def test_the_same_rows_piped_twice_are_new_events(command, client, model):
    for _ in range(2):
        command("send", "-", "--model", model, "--stream", "s", piped='{"y": 1.5}\n')
    assert actual(client, model) == [1.5, 1.5]


def test_a_full_queue_is_waited_out(command, client, model, tmp_path, after_post):
    full = httpx.Response(429, headers={"retry-after": "0"}, json={"detail": "The queue is full."})
    after_post.hook = lambda count: full if count in (2, 3, 4) else None
    output = command("send", write(tmp_path / "s.csv", wave(300)), "--model", model)
    assert output.err.count("The queue is full") == 1
    client.send(f"{model} twin", "s", {"y": wave(300)}, wait=True)
    assert_twins(client, model, f"{model} twin")


def test_skipped_lines_are_told_and_dropped_rows_fail_the_command(command, model, tmp_path, after_post):
    (tmp_path / "s.csv").write_text("Report\n\ntime,y\n2024-01-01,1\n2024-01-02,2\nTotal,3\n")
    receipt = {"accepted": 2, "dropped": 1, "notes": ["One row had no use."]}
    after_post.hook = lambda _: httpx.Response(202, json=receipt)
    error = command("send", tmp_path / "s.csv", "--model", model, code=1).err
    assert all(words in error for words in ("lines 1 to 2", "line 6", "One row had no use.", "1 of the rows could not"))


def test_a_label_that_finds_no_step_fails_the_command(command, client, model, tmp_path):
    client.create(model, targets=[], covariates=["x"], outcomes=["y"], time_column="time", interval="event")
    client.send(model, "s", {"time": ["2024-01-02", "2024-01-03"], "x": [1, 2]}, wait=True)
    (tmp_path / "s.csv").write_text("time,y\n2024-01-01,5\n2024-01-02,6\n")
    assert "dropped 1 rows. They are labels" in command("send", tmp_path / "s.csv", "--model", model, code=1).err


def test_a_saved_range_answer_is_sent(command, client, model, tmp_path):
    (tmp_path / "answer.json").write_text(json.dumps(range_answer("jobs_total", *map(str, range(0, 400, 20)))))
    command("send", tmp_path / "answer.json", "--model", model)
    assert client.scores(model, '{"a.b"="x\\"y",job="db"}')["columns"]["rate"]["actual"][-3:] == [2, 2, 2]


def test_each_sequence_of_a_split_file_ends_once(command, client, model, tmp_path):
    rows = [(f"job{job}", event) for job in range(60) for event in ["open", *["read"] * (job % 5), "close"]]
    (tmp_path / "log.csv").write_text("stream,y\n" + "".join(f"{job},{event}\n" for job, event in rows))
    command("send", tmp_path / "log.csv", "--model", model, "--end-sequence")
    assert actual(client, model, "job0") == ["open", "close", None]
    assert actual(client, model, "job57") == ["open", "read", "read", "close", None]
    assert "next y" in command("forecast", model, "job0").out


def test_sequences_are_learned_as_they_end_and_a_resent_log_adds_nothing(command, client, model, tmp_path):
    jobs = [(f"job{job}", ["open", "read", "close"] * (30 if job == 5 else 1)) for job in range(600)]
    rows = sorted(
        (job + 7 * step, name, event) for job, (name, events) in enumerate(jobs) for step, event in enumerate(events)
    )
    (tmp_path / "log.csv").write_text("time,stream,y\n" + "".join(f"{1_700_000_000 + t},{s},{y}\n" for t, s, y in rows))
    command("send", tmp_path / "log.csv", "--model", model, "--end-sequence")
    assert actual(client, model, "job5") == [*jobs[5][1], None]
    assert client.scores(model, "job599")["surprise"][1] < client.scores(model, "job0")["surprise"][1] / 2
    assert "Sent 0 events" in command("send", tmp_path / "log.csv", "--model", model, "--end-sequence", "--again").out


def test_rows_that_only_look_resent_can_be_called_new(command, client, model, tmp_path):
    file = tmp_path / "s.csv"
    file.write_text("time,y\n" + "".join(f"{1_700_000_000 + step},1.5\n" for step in range(20)))
    sending = ("send", file, "--model", model, "--spec", '{"interval": "event"}', "--again")
    command(*sending)
    assert "--new" in command(*sending).err
    command(*sending, "--new")
    assert actual(client, model) == [1.5] * 40


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("y\n" + "1.5\n" * 500 + "broken\n", [], "broken"),
        ("stream,y\na,1\nb,2\n", ["--stream", "s"], "2 streams"),
        ("y\n1\n", ["--spec", '{"horizn": 3}'], "horizn"),
        ("y\n1\n", ["--spec", "{horizon: 3}"], "not valid JSON"),
        ("y\n1\n", ["--spec", "missing.json"], "missing.json"),
        ("", [], "no rows"),
    ],
    ids=range(6),
)
def test_a_refused_file_gets_one_line_and_creates_nothing(command, client, model, tmp_path, text, options, cause):
    (tmp_path / "s.csv").write_text(text)
    error = command("send", tmp_path / "s.csv", "--model", model, *options, code=1).err
    assert error.count("\n") == 1 and cause in error
    assert model not in [each["name"] for each in client.models()]


def test_a_spec_that_contradicts_the_model_is_refused(command, client, model, tmp_path):
    client.create(model, horizon=5)
    file = write(tmp_path / "s.csv", wave(20))
    assert "horizon 5" in command("send", file, "--model", model, "--horizon", 6, code=1).err
    assert json.loads(command("send", file, "--model", model, "--dry-run").out)["columns"] == {"y": "target"}
    assert client.status(model)["events_accepted"] == 0
    assert "Sent 20" in command("send", file, "--model", model, "--horizon", 5).out


def test_forecasts_keep_users_text_as_text(command, client, model, tmp_path):
    column, stream = "=SUM(A1) $\\frac$ [bold]", "north\u202e"
    client.send(
        model,
        stream,
        {"time": list(range(1_700_000_000, 1_700_006_000, 60)), column: [-value for value in wave(100)]},
        wait=True,
    )
    median = client.forecast(model, stream)["columns"][column]["median"]

    header, *rows = csv.reader(io.StringIO(command("forecast", model, "--csv").out))
    assert header[:3] == ["step", "time", f"'{column}"]
    assert [float(row[2]) for row in rows] == median
    assert column in command("forecast", model, stream).out
    assert column in command("status", model).out
    command("forecast", model, "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "\x1b" not in command("forecast", model, "\x1b[2J", code=1).err


def test_a_file_with_plans_gives_one_table_for_all_streams(command, client, model, tmp_path):
    rows = pl.concat(shop(40).with_columns(stream=pl.lit(name)) for name in ("=north", "south\u202e"))
    rows.write_csv(tmp_path / "sales.csv")
    options = ("--future-covariate", "promo", "--holidays", "us", "--horizon", 4)
    assert "Sent 88 events" in (sent := command("send", tmp_path / "sales.csv", "--model", model, *options).out)
    assert "8 of them plans" in sent
    assert client.status(model)["spec"]["holidays"] == "US"

    table, printed = client.forecasts(model), pl.read_csv(command("forecast", model, "--csv").out.encode())
    assert printed["stream"].to_list() == ["'=north"] * 4 + ["south\\u202e"] * 4
    assert printed.drop("stream", "time").equals(table.drop("stream", "time"))
    assert table.columns[1:] == client.forecast(model, "=north").to_polars().columns
    assert len(command("forecast", model).out.splitlines()) == 9
    total = command("forecast", model, "=north").out.splitlines()[-1].split()
    assert (total[0], float(total[-1])) == ("total", pytest.approx(table["sales_mean"][:4].sum(), rel=1e-3))
    assert "Name one" in command("forecast", model, "--plot", tmp_path / "plot.png", code=1).err


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@x", " =1", "\t=1", "\r=1"])
def test_no_text_cell_is_a_formula(text):
    assert spreadsheet_cell(text)[0] in "'\\"


def test_the_installed_command_reads_a_pipe_and_reports(service, model, tmp_path):
    env = {"BPTT_URL": service.url, "XDG_STATE_HOME": tmp_path}
    sent = bptt("send", "-", "--model", model, "--stream", "s", env=env, input="y\n1\n2\n3\n")
    assert sent.returncode == 0, sent.stderr
    assert json.loads(bptt("status", model, "--json", env=env).stdout)["events_processed"] == 3


def test_send_names_the_columns_that_a_file_lacks(command, model):
    sending = ("send", "-", "--model", model, "--no-wait")
    assert "absent" not in command(*sending, piped="y,z\n1,2\n").err
    assert "absent, so missing: z" in command(*sending, piped="y\n3\n").err
