"""Sorting texts by example: kernel ridge regression on their embeddings and their words.

A sentence's embedding mostly shows its topic. The words add what it misses, such as "prove".
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
"""Embeddings of unit length."""
KERNEL_SHARPNESS = 2
REGULARISATION = 0.2
STEM_CHARACTERS = 5


class Classifier:
    def __init__(self, classes: Sequence[Sequence[str]], vectors: Vectors) -> None:
        """`classes` has each class's examples, and `vectors` a row for each of those, in order."""
        self.examples = [text for examples in classes for text in examples]
        self.labels = [label for label, examples in enumerate(classes) for _ in examples]
        self._vectors = vectors
        self._scores = LRUCache[str, list[float]](8192)
        terms = [_terms(text) for text in self.examples]
        counts = Counter(term for each in terms for term in each)
        self._idf = {term: math.log((1 + len(terms)) / count) for term, count in counts.items()}
        postings = defaultdict(list)
        for index, each in enumerate(terms):
            for term, weight in self._weights(each).items():
                postings[term].append((index, weight))
        self._postings = {term: np.array(found).T for term, found in postings.items()}
        kernel = np.stack(
            [self._similarities(*pair) for pair in zip(self.examples, vectors, strict=True)]
        )
        # A class with few examples is regularised less, so that it isn't outvoted.
        sizes = np.array([len(classes[label]) for label in self.labels])
        kernel += np.diag(REGULARISATION * sizes / sizes.max())
        self._coefficients = np.linalg.solve(kernel, np.eye(len(classes))[self.labels])

    def scores(self, text: str, vector: Vectors) -> list[float]:
        """A score for each class: near 1 for a text like its examples, and near 0 for others."""
        if text not in self._scores:  # A conversation's earlier turns come with every request.
            scores = np.einsum("e,ec->c", self._similarities(text, vector), self._coefficients)
            self._scores[text] = [float(score) for score in scores]
        return self._scores[text]

    def nearest(self, text: str, vector: Vectors, count: int) -> list[int]:
        """The indices of the most similar examples."""
        return [int(index) for index in np.argsort(-self._similarities(text, vector))[:count]]

    def _similarities(self, text: str, vector: Vectors) -> NDArray[np.float64]:
        # Unlike `@`, `einsum` starts no BLAS threads, which would go on spinning beside a model's.
        cosines = np.einsum("ed,d->e", self._vectors, vector).astype(np.float64)
        similarities: NDArray[np.float64] = np.exp(KERNEL_SHARPNESS * (cosines - 1))
        for term, weight in self._weights(_terms(text)).items():
            indices, weights = self._postings[term]
            similarities[indices.astype(int)] += weight * weights
        return similarities

    def _weights(self, terms: set[str]) -> dict[str, float]:
        """The TF-IDF vector of the terms that any example has."""
        known = {term: self._idf[term] for term in terms if term in self._idf}
        length = math.hypot(*known.values())
        return {term: weight / length for term, weight in known.items()}


def _terms(text: str) -> set[str]:
    """The starts of words, and pairs of words, without case or accents."""
    letters = unicodedata.normalize("NFD", text.lower())
    words = re.findall(r"\w+|[^\w\s]", "".join(c for c in letters if not unicodedata.combining(c)))
    pairs = (f"{first} {second}" for first, second in pairwise(["^", *words]))
    return {*(word[:STEM_CHARACTERS] for word in words), *pairs}
