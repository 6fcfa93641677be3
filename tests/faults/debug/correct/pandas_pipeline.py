"""pandas parses, merges, groups, reindexes and smooths a table with missing values."""

import io

import numpy as np
import pandas as pd

random = np.random.default_rng(0)
days = pd.date_range("2024-01-01", periods=120)
sales = pd.DataFrame(
    {
        "day": random.choice(days[::2], size=3000),
        "shop": random.integers(12, size=3000),
        "units": random.integers(1, 9, size=3000),
        "price": np.where(random.random(3000) < 0.1, np.nan, random.uniform(1, 5, size=3000)),
    }
)
sales = pd.read_csv(io.StringIO(sales.to_csv(index=False)), parse_dates=["day"])
shops = pd.DataFrame({"shop": range(10), "region": ["north", "south"] * 5, "staff": range(2, 12)})

table = sales.merge(shops.astype({"staff": "Int64"}), on="shop", how="left")
table["region"] = table["region"].fillna("online").astype("category")
table["price"] = table["price"].fillna(table.groupby("shop")["price"].transform("median"))
table["revenue"] = table["units"] * table["price"]
assert (table["units"] / table["staff"]).isna().sum() == (table["shop"] >= 10).sum()

daily = table.groupby(["day", "region"], observed=True)["revenue"].sum().unstack().reindex(days)
smooth = daily.interpolate().rolling(7, min_periods=3).agg(["mean", "std"])
assert smooth.iloc[2:].notna().all(axis=None)
assert daily.shift(2).diff().isna().any(axis=None)
assert np.isclose(daily.resample("W").sum().to_numpy().sum(), table["revenue"].sum())
