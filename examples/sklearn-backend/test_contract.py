import numpy as np
import skops.io
from sklearn.linear_model import LinearRegression

from tritoncore.testing import BackendContract

SUMMING = LinearRegression(fit_intercept=False).fit(np.eye(2), [1, 1])


class TestSklearn(BackendContract):
    def write_model(self, folder):
        (folder / "1").mkdir()
        skops.io.dump(SUMMING, folder / "1/model.skops")
        (folder / "config.pbtxt").write_text('backend: "sklearn"')

    def sample(self, seed):
        return {"X": np.float32([[seed, 1]])}, {"predict": np.float64([[seed + 1]])}

    def failing_inputs(self):
        return {"X": np.float32([[np.nan, 1]])}
