"""Fits a classifier to Fisher's iris data, and saves it into the repository `models`."""

from pathlib import Path

import skops.io
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

iris = load_iris()
classifier = LogisticRegression(max_iter=500).fit(iris.data, iris.target_names[iris.target])
Path("models/iris/1").mkdir(parents=True, exist_ok=True)
skops.io.dump(classifier, "models/iris/1/model.skops")
Path("models/iris/config.pbtxt").write_text('backend: "sklearn"\nmax_batch_size: 256\n')
