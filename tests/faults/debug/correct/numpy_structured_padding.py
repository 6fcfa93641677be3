"""Every field of an aligned record is written. The padding between the fields is not."""

import io
import pickle

import numpy as np

RECORD = np.dtype([("flag", "u1"), ("price", "f8"), ("shop", "i2"), ("name", "S5")], align=True)

random = np.random.default_rng(0)
records = np.empty(500, RECORD)
records["flag"] = random.integers(2, size=500)
records["price"] = random.random(500)
records["shop"] = random.integers(20, size=500)
records["name"] = b"tea"

ordered = np.sort(records, order=["shop", "price"])
flagged = np.concatenate([ordered[ordered["flag"] == flag] for flag in (0, 1)])
assert np.isclose(flagged["price"].sum(), records["price"].sum())

file = io.BytesIO()
np.save(file, records)
file.seek(0)
assert np.array_equal(np.load(file), records)
assert np.array_equal(pickle.loads(pickle.dumps(records)), records)
assert np.array_equal(np.frombuffer(records.tobytes(), RECORD), records)
