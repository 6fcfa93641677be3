"""The rates start as zeros, so the skipped elements have a value."""

import numpy as np

random = np.random.default_rng(0)
views = random.poisson(2.0, size=500)
clicks = random.binomial(views, 0.3)
price = random.uniform(0.1, 2.0, size=500)

click_rate = np.divide(clicks, views, out=np.zeros(len(views)), where=views > 0)
revenue_per_view = click_rate * price
print(f"mean revenue per view: {revenue_per_view.mean():.4f}")
