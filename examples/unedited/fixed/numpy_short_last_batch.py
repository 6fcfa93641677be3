"""The loop includes the short last batch."""

import numpy as np

BATCH = 64


def predict(features, weights):
    predictions = np.empty(len(features), np.float32)
    for start in range(0, len(features), BATCH):
        predictions[start : start + BATCH] = features[start : start + BATCH] @ weights
    return predictions


random = np.random.default_rng(0)
features = random.standard_normal((1000, 16), np.float32)
weights = random.standard_normal(16, np.float32)
targets = features @ weights + 0.1 * random.standard_normal(1000, np.float32)

predictions = predict(features, weights)
errors = predictions - targets
print(f"RMSE: {np.sqrt(np.mean(errors**2)):.4f}")
