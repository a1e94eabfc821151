"""What the operator is told when Ray cannot place a trainer, or kills one."""

from tests.support.processes import free_port, wait_until
from tests.support.redis_servers import running_redis
from tests.support.service import START_SECONDS, Command

NO_MEMORY = {"RAY_memory_usage_threshold": 0.001}


def test_the_log_says_why_no_trainer_runs(tmp_path):
    port = free_port()
    env = {"RAY_AUTH_TOKEN": "ray-secret"}
    workers, head = ["workers", "--workers", 1, "--ray-address"], f"127.0.0.1:{port}"
    # The head has no CPUs, and the other node counts its memory as full.
    with (
        running_redis() as server,
        Command(tmp_path, "ray-head", "--port", port, env=env),
        Command(tmp_path, *workers, "auto", "--redis-url", server.url, env=env | {"RAY_ADDRESS": head}) as unplaced,
    ):
        wait_until(lambda: "0 of the cluster's 0 are free" in unplaced.log, START_SECONDS)
        unplaced.kill()
        with Command(tmp_path, *workers, head, "--redis-url", server.url, env=env | NO_MEMORY) as starved:
            wait_until(lambda: "Replacing a trainer" in starved.log, START_SECONDS)
            assert "low on memory" in starved.log and "BPTT_CACHE_BYTES" in starved.log
