"""scikit-learn imputes, scales, fits and cross-validates several kinds of model."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

features, labels = make_blobs(400, n_features=12, centers=3, random_state=0)
clusters = KMeans(3, n_init=2, random_state=0).fit_predict(features)
assert adjusted_rand_score(labels, clusters) > 0.9

features[np.random.default_rng(0).random(features.shape) < 0.05] = np.nan
for classifier in (
    LogisticRegression(),
    RandomForestClassifier(20, random_state=0),
    HistGradientBoostingClassifier(max_iter=10, random_state=0),
    KNeighborsClassifier(),
    SVC(),
):
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), PCA(6), classifier)
    assert cross_val_score(pipeline, features, labels, cv=3, error_score="raise").mean() > 0.9
