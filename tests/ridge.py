"""A learner from outside the package: ridge regression with normal errors."""

import numpy as np
from scipy.stats import norm

from piven_jax import ArrayLearner, Forecast

LEVELS = np.array([0.01, 0.1, 0.5, 0.9, 0.99])


def train(features, targets, weights, settings):
    mean, scale = features.mean(axis=0), features.std(axis=0) + 1e-9
    scaled, intercept = (features - mean) / scale, np.average(targets, weights=weights)
    gram = (scaled.T * weights) @ scaled + settings["penalty"] * np.eye(len(mean))
    slopes = np.linalg.solve(gram, (scaled.T * weights) @ (targets - intercept))
    noise = np.std(targets - intercept - scaled @ slopes)
    return {"mean": mean, "slopes": slopes / scale, "intercept": intercept, "noise": noise}


def predict(arrays, features, settings):
    point = arrays["intercept"] + (features - arrays["mean"]) @ arrays["slopes"]
    return Forecast.from_quantiles(LEVELS, point[:, None] + arrays["noise"] * norm.ppf(LEVELS))


RIDGE = ArrayLearner(train, predict, options={"penalty": 1.0})
