"""scikit-learn's bundled digits: a set that needs no network."""

import numpy as np

from .imageset import Contents


def read_digits() -> Contents:
    from sklearn.datasets import load_digits  # Slow to import, and a cached load doesn't need it.

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)[:, None]
    # Unlike numpy's newer generators, RandomState gives the same stream in every release.
    order = np.random.RandomState(0).permutation(len(images))
    train, test = np.split(digits.target[order], [len(order) * 4 // 5])
    return Contents(tuple("0123456789"), train, test, images.shape[1:], [images[order]])
