"""What the Spark tests run in Python workers."""

import os
import signal
import time

import pyspark

from arena_client.spark import task_arena
from examples.cluster import spark_inference as example


def predict_and_be_killed_once(numbers, directory):
    """Score batches. Partition 3's first attempt is killed while it holds memory."""
    context = pyspark.TaskContext.get()

    def note(kind):
        with (directory / kind).open("a") as file:
            print(os.getpid(), file=file)

    def load():
        note("loads")
        return example.load_weights()

    for number, scores in example.predict(numbers, load):
        if (context.partitionId(), context.attemptNumber()) == (3, 0):
            extra = task_arena().zeros(32 << 20, "uint8", persistent=True)
            extra.pin()
            note("kills")
            os.kill(os.getpid(), signal.SIGKILL)
        # Each executor has its own working directory.
        yield number, scores, context.attemptNumber(), os.getcwd()


def hold_memory(_, ending):
    with task_arena() as arena:
        held = arena.zeros(32 << 20, "uint8", persistent=True)
        yield held.nbytes
        if ending == "raises":
            raise ZeroDivisionError
        time.sleep(600)


def where(_):
    with task_arena() as arena:
        yield pyspark.TaskContext.get().resources()["gpu"].addresses[0], arena.address
