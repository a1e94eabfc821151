"""The KubeRay manifest, as far as it can be checked without a cluster."""

from pathlib import Path

import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from service.settings import PREFIX, Settings
from workers.pool import TRAINER_BASE_BYTES

MANIFEST = Path(__file__).parents[2] / "deploy/kuberay/bptt.yaml"
OBJECTS = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(MANIFEST.read_text())}


def test_rays_autoscaler_can_give_each_trainer_a_node():
    variables = OBJECTS["ConfigMap", "bptt"]["data"]
    fields = {name.removeprefix(PREFIX).lower(): value for name, value in variables.items() if name.startswith(PREFIX)}
    settings = Settings(**fields)
    cluster = OBJECTS["RayCluster", "bptt-ray"]
    config = _derive_autoscaling_config_from_ray_cr(cluster | {"metadata": cluster["metadata"] | {"namespace": "x"}})
    nodes = config["available_node_types"]["trainers"]
    assert (nodes["min_workers"], nodes["max_workers"]) == (settings.workers, settings.max_workers)
    assert nodes["resources"]["CPU"] == settings.worker_cpus
    assert nodes["resources"]["memory"] > settings.cache_bytes + TRAINER_BASE_BYTES
    assert cluster["spec"]["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
