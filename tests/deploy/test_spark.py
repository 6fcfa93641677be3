"""Real PySpark: jobs on a local cluster of two executors, and spark-submit against Kubernetes."""

import contextlib
import functools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyspark
import pytest
from py4j.protocol import Py4JJavaError
from threadpoolctl import threadpool_limits

from arena_proto import arena_pb2 as pb
from examples.cluster import spark_inference as example
from tests.deploy import kubernetes, spark_tasks
from tests.deploy.pods import pod_spec
from tests.deploy.processes import DEPLOY, EXAMPLES, PATH, ROOT, background, run
from tests.support.brokers import Broker, eventually
from tests.support.node import Node

pytestmark = [pytest.mark.usefixtures("loopback_only"), pytest.mark.timeout(600)]

SUBMIT = Path(pyspark.__file__).parent / "bin" / "spark-submit"


@pytest.fixture(scope="module")
def spark_env(tmp_path_factory):
    """A Spark home of our own, since a local cluster writes its executors' files there."""
    home = tmp_path_factory.mktemp("spark-home")
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(SUBMIT.parents[1] / name)
    variables = {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
        "ARENA_BROKER_TIMEOUT": "60",
        "PATH": PATH,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield dict(os.environ)


@contextlib.contextmanager
def cluster(master, variables, settings=()):
    # The JVM outlives a context, and would offer the first one's settings as defaults.
    conf = pyspark.SparkConf(loadDefaults=False).setMaster(master).setAppName("test")
    conf.setAll([("spark.ui.enabled", "false"), ("spark.task.maxFailures", "2"), *settings])
    conf.setExecutorEnv(pairs=[("PYTHONPATH", str(ROOT)), *variables.items()])
    with pyspark.SparkContext(conf=conf) as context:
        yield context


def holds(broker, nbytes):
    status = broker.status()
    return not status.clients and status.reserved_bytes == nbytes


@pytest.fixture(scope="class")
def host():
    with Broker() as broker:
        yield broker


@pytest.fixture(scope="class")
def spark(spark_env, host):
    wait_for_both = [
        ("spark.cores.max", "4"),
        ("spark.scheduler.minRegisteredResourcesRatio", "1"),
        ("spark.scheduler.maxRegisteredResourcesWaitingTime", "120s"),
    ]
    variables = {"ARENA_BROKER_SOCKET": str(host.socket)}
    with cluster("local-cluster[2,2,1024]", variables, wait_for_both) as context:
        yield context


class TestOnTheHost:
    def test_inference_survives_a_killed_task_on_one_copy_of_the_weights(
        self, spark, host, tmp_path
    ):
        task = functools.partial(spark_tasks.predict_and_be_killed_once, directory=tmp_path)
        rows = spark.parallelize(range(32), 8).mapPartitions(task).collect()
        numbers, scores, attempts, executors = zip(*rows, strict=True)

        weights = example.load_weights()
        assert numbers == tuple(range(32))
        with threadpool_limits(1):  # as in Spark's workers, since BLAS rounds by thread count
            for number in numbers:
                hidden = np.maximum(example.load_batch(number) @ weights["hidden"], 0)
                np.testing.assert_array_equal(scores[number], hidden @ weights["output"])
        assert len(set(executors)) == 2
        assert len((tmp_path / "kills").read_text().split()) == 1
        assert attempts == (0,) * 12 + (1,) * 4 + (0,) * 16

        assert len((tmp_path / "loads").read_text().split()) == 1
        (buffer,) = host.stub.ListBuffers(pb.ListBuffersRequest(), timeout=60).buffers
        assert 0 <= buffer.nbytes - sum(each.nbytes for each in weights.values()) < 2 << 20
        eventually(lambda: holds(host, buffer.nbytes))

    @pytest.mark.parametrize("ending", ["raises", "is cut short", "is cancelled"])
    def test_nothing_is_left_of_a_task_that(self, spark, host, ending):
        before = host.status().reserved_bytes
        task = functools.partial(spark_tasks.hold_memory, ending=ending)
        rdd = spark.parallelize([0], 1).mapPartitions(task)
        if ending == "raises":
            with pytest.raises(Exception, match="ZeroDivisionError"):
                rdd.collect()
        elif ending == "is cut short":
            assert rdd.take(1) == [32 << 20]
        else:
            with ThreadPoolExecutor() as pool:
                job = pool.submit(rdd.collect)
                eventually(lambda: host.status().reserved_bytes > before, 120)
                spark.cancelAllJobs()
                with pytest.raises(Py4JJavaError, match="cancelled"):
                    job.result(120)
        eventually(lambda: holds(host, before), 60)


def test_tasks_reach_the_broker_of_the_gpu_that_spark_assigned(spark_env, tmp_path):
    with Node(0, 1) as node:
        smi, script = tmp_path / "nvidia-smi", tmp_path / "find-gpus.sh"
        smi.write_text(f"#!/bin/sh\necho {node.uuid(0)}\necho {node.uuid(1)}\n")
        script.write_text(f"#!/bin/sh\nPATH={tmp_path}:$PATH {DEPLOY}/spark/find-gpus.sh\n")
        smi.chmod(0o755)
        script.chmod(0o755)
        settings = [
            ("spark.worker.resource.gpu.amount", "2"),
            ("spark.worker.resource.gpu.discoveryScript", str(script)),
            ("spark.executor.resource.gpu.amount", "2"),
            ("spark.task.resource.gpu.amount", "1"),
        ]
        names = ("ARENA_BROKER_DIR", "LD_LIBRARY_PATH", "STANDIN_DEVICES")
        variables = {name: node.env[name] for name in names} | {"CUDA_VISIBLE_DEVICES": "1,0"}
        with cluster("local-cluster[1,2,1024]", variables, settings) as spark:
            found = spark.parallelize(range(2), 2).mapPartitions(spark_tasks.where).collect()
    assert dict(found) == {node.uuid(gpu): node.sockets[gpu] for gpu in (0, 1)}


def test_the_example_runs_under_spark_submit(spark_env):
    with Node("host") as node:
        command = [SUBMIT, "--master=local-cluster[2,1,1024]", EXAMPLES / "spark_inference.py"]
        output = run(*command, env=spark_env | {"ARENA_BROKER_DIR": str(node.directory)})
    assert "scored 2048 rows" in output


def test_the_pod_that_spark_makes_from_the_template_is_accepted_as_restricted(
    api_server, spark_env
):
    namespace = api_server.namespace()
    command = [
        SUBMIT,
        f"--master=k8s://{kubernetes.ADDRESS}",
        "--properties-file=deploy/spark/kubernetes.conf",
        f"--conf=spark.kubernetes.namespace={namespace}",
        "--conf=spark.kubernetes.container.image=my-spark",
        "--conf=spark.executor.instances=1",
        EXAMPLES / "spark_inference.py",
    ]

    def pods():
        assert driver.poll() is None
        return json.loads(api_server.kubectl("get", "pods", "-n", namespace, "-ojson"))["items"]

    env = spark_env | {"KUBECONFIG": str(api_server.kubeconfig)}
    with background(*command, env=env, cwd=ROOT) as driver:
        (pod,) = eventually(pods, 240)

    spec, template = pod["spec"], pod_spec(DEPLOY / "spark" / "executor-pod.yaml")
    (sidecar,), (executor,) = spec["initContainers"], spec["containers"]
    for key in ("restartPolicy", "args", "env", "resources", "volumeMounts"):
        assert sidecar[key] == template["initContainers"][0][key]
    assert spec["resourceClaims"] == template["resourceClaims"]
    assert (executor["image"], executor["args"]) == ("my-spark", ["executor"])
    assert executor["resources"]["claims"] == sidecar["resources"]["claims"]
    assert "nvidia.com/gpu" not in executor["resources"]["limits"]
    assert sidecar["env"][0] in executor["env"]
    assert sidecar["volumeMounts"][0] in executor["volumeMounts"]
