import re
import signal
from pathlib import Path

from bptt_client import Client
from tests.support.processes import require, wait_until
from tests.support.service import START_SECONDS, Service


def test_the_demo_shows_learning_and_keeps_nothing(tmp_path):
    require("redis-server")
    # Settings meant for real use must not send generated data there.
    env = {"BPTT_DATA_DIR": tmp_path / "real", "BPTT_REDIS_URL": f"unix://{tmp_path}/real.sock"}
    with Service(tmp_path, command="demo", env=env) as demo:

        def losses():
            return [float(loss) for loss in re.findall(r"^ +[\d,]+ +[\d,]+ +([\d.]+) +[\d.]+ .* MW$", demo.log, re.M)]

        wait_until(lambda: len(losses()) >= 3 and "(planted)" in demo.log, START_SECONDS)
        assert losses()[-1] < losses()[0]
        assert f"{demo.url}/" in demo.log
        assert Client(demo.url).status("demo")["streams"] == 6

        throwaway = demo.find("redis")[0].cwd()
        assert demo.stop(signal.SIGINT) == 0
        assert not (tmp_path / "real").exists() and not Path(throwaway).exists()
        assert "Traceback" not in demo.log
