"""The loop drops the short last batch, so its predictions are never written."""

import numpy as np

BATCH = 64


def predict(features, weights):
    predictions = np.empty(len(features), np.float32)  # allocated
    for start in range(0, len(features) - BATCH + 1, BATCH):
        predictions[start : start + BATCH] = features[start : start + BATCH] @ weights
    return predictions


random = np.random.default_rng(0)
features = random.standard_normal((1000, 16), np.float32)
weights = random.standard_normal(16, np.float32)
targets = features @ weights + 0.1 * random.standard_normal(1000, np.float32)

predictions = predict(features, weights)
errors = predictions - targets  # used
print(f"RMSE: {np.sqrt(np.mean(errors**2)):.4f}")
