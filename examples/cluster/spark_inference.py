"""Batch inference in PySpark, with one copy of the weights however many workers there are.

    arena-broker --device host &
    spark-submit --master 'local-cluster[2,1,1024]' examples/cluster/spark_inference.py

On a GPU the arithmetic is CuPy's, and on the host NumPy's.
"""

import numpy as np

from arena_client.spark import attach_or_publish, task_arena

MODEL = "example-mlp-v1"


def load_weights():
    rng = np.random.default_rng(0)
    shapes = {"hidden": (512, 2048), "output": (2048, 10)}
    return {key: rng.standard_normal(shape, dtype="float32") for key, shape in shapes.items()}


def load_batch(number):
    return np.random.default_rng(number).standard_normal((64, 512), dtype="float32")


def predict(numbers, load=load_weights):
    with task_arena() as arena:

        def view(storage):
            return storage.numpy() if arena.device == "host" else storage.cupy()

        weights = attach_or_publish(arena, MODEL, load)
        for number in numbers:
            with arena.step():
                x = view(arena.from_array(load_batch(number)))
                hidden = (x @ view(weights["hidden"])).clip(min=0)
                scores = (hidden @ view(weights["output"])).tolist()
            yield number, scores  # plain data, since Spark serialises it after the step has ended


def main():
    from pyspark import SparkContext

    with SparkContext(appName="arena-inference") as spark:
        results = spark.parallelize(range(32), 8).mapPartitions(predict).collect()
    print(f"scored {sum(len(scores) for _, scores in results)} rows")


if __name__ == "__main__":
    main()
