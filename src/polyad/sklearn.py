"""scikit-learn estimators. X has its samples on axis 0, and NaN where values are missing.

Example:
    >>> import polyad
    >>> X = polyad.random_model((30, 8, 9), rank=2).to_tensor()
    >>> CP(rank=2).fit(X[:20]).transform(X[20:]).shape
    (10, 2)
"""

from collections.abc import Mapping
from math import prod
from typing import Any, Self, cast

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
)
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from polyad.algebra import reconstruct_cp_tensor
from polyad.checks import copy_to_host, validate_numeric_array
from polyad.clustering.cluster import cluster
from polyad.errors import InputError
from polyad.fitting.cp_fit.api import cp
from polyad.fitting.multilinear import MultilinearFit
from polyad.fitting.scoring import NewSamples
from polyad.fitting.tucker.api import tucker
from polyad.fitting.tucker.ranks import Ranks, validate_ranks
from polyad.fitting.tucker.result import TuckerFit
from polyad.models.device import Device
from polyad.models.layout import is_labeled
from polyad.preprocessing import preprocess
from polyad.problems.entry_weights import validate_entry_weights
from polyad.problems.input_validation import validate_data
from polyad.tensors.inputs import TensorInput, as_tensor_input
from polyad.validation.rank.api import select_rank

__all__ = ["CP", "CenterScale", "TensorKMeans", "Tucker"]


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """The base of all estimators: scikit-learn's tags, input validation and random state."""

    _supports_sparse = True

    def __sklearn_tags__(self) -> Any:
        """Declare that the input may be 3-D, contain NaN and, if supported, be sparse."""
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = self._supports_sparse
        return tags

    def _validate_input(self, X: Any, *, is_fitting: bool = False) -> TensorInput:
        """Convert `X` under scikit-learn's conventions, in which mode 1 holds the features.

        With `is_fitting`, this sets `n_features_in_`. Otherwise the estimator must be fitted, and
        an unlabelled `X` must have that many features.
        """
        if not is_fitting:
            check_is_fitted(self)
        X = X if hasattr(X, "shape") else np.asanyarray(X)
        if isinstance(X, np.ndarray) and (X.dtype.hasobject or X.ndim < 2 or not X.size):
            X = check_array(X, dtype=float, allow_nd=True, ensure_all_finite="allow-nan")
        tensor_input = as_tensor_input(X)
        n_features = tensor_input.layout.shape[1]
        if is_fitting:
            self.n_features_in_ = n_features
        elif n_features != self.n_features_in_ and not is_labeled(X):  # Labels are aligned by name.
            raise InputError(
                f"X has {n_features} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return tensor_input

    def _build_fit_options(self) -> dict[str, Any]:
        """Return the estimator's parameters as keywords, with `random_state` converted to `rng`."""
        options: dict[str, Any] = self.get_params(deep=False)
        seed = options.pop("random_state")
        if not isinstance(seed, int | np.integer | np.random.Generator):
            seed = check_random_state(seed).randint(2**31 - 1)
        return {**options, "rng": seed}


class _Decomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):  # type: ignore[misc]
    """The base of the transformers that fit a multilinear model, `CP` and `Tucker`."""

    fit_: MultilinearFit[Any]

    def _store_fit(self, fit: MultilinearFit[Any], n_features_out: int) -> Self:
        """Set the fitted attributes from `fit`, and return the estimator."""
        self.fit_ = fit
        self.components_ = list(fit.model.factors[1:])
        self.n_iter_ = fit.n_iter
        self._n_features_out = n_features_out
        return self

    def _resolve_entry_weights(self, entry_weights: Any) -> Any:
        """Return the entry weights to use for new samples: by default, the argument unchanged."""
        return entry_weights

    def score(self, X: Any, y: Any = None, entry_weights: Any = None) -> float:
        """Return the fraction of ‖X‖² that the model explains, with optimal scores for `X`."""
        tensor_input = self._validate_input(X)
        fit = self.fit_
        weights = self._resolve_entry_weights(entry_weights)
        samples = NewSamples.from_input(
            tensor_input, None, fit.layout, mode=0, dtype=fit.model.dtype, entry_weights=weights
        )
        norm = samples.data.whiten(fit.specification.noise_covariance).norm
        squared_errors = copy_to_host(fit.residuals(tensor_input, entry_weights=weights))
        return float(1 - np.nansum(squared_errors) / (norm or 1) ** 2)


class CP(_Decomposition):
    """A transformer whose output features are each sample's CP scores.

    The parameters are those of `polyad.cp`. With `rank=None`, `select_rank` chooses the rank.

    Attributes:
        fit_: The `CPFit`.
        components_: The factors of modes 1 and above.
        entry_weights_: Those passed to `fit`. If all samples share them, they apply to new samples.
    """

    def __init__(
        self,
        rank: int | None = 2,
        *,
        constraints: Any = None,
        loss: str = "squares",
        max_coherence: float | str | None = None,
        noise_covariance: Any = None,
        ridge: float | None = None,
        n_init: int | None = None,
        tol: float | None = None,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.rank = rank
        self.constraints = constraints
        self.loss = loss
        self.max_coherence = max_coherence
        self.noise_covariance = noise_covariance
        self.ridge = ridge
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, entry_weights: Any = None) -> Self:
        """Fit a CP model to `X`, whose samples are on axis 0. `y` is ignored."""
        tensor_input = self._validate_input(X, is_fitting=True)
        options = self._build_fit_options()
        options["entry_weights"] = entry_weights
        if self.rank is None:
            shared_names = "constraints", "loss", "entry_weights", "noise_covariance", "rng"
            shared_options = {name: options[name] for name in shared_names}
            options["rank"] = select_rank(tensor_input, **shared_options).rank
        fit = cp(tensor_input, **options)
        self.entry_weights_ = entry_weights
        return self._store_fit(fit, n_features_out=fit.rank)

    def fit_transform(self, X: Any, y: Any = None, entry_weights: Any = None) -> Any:
        """Fit a CP model to `X`, and return its scores, of shape (n_samples, rank)."""
        return self.fit(X, y, entry_weights).fit_.scores()

    def transform(self, X: Any, entry_weights: Any = None) -> Any:
        """Return the scores of new samples, of shape (n_samples, rank), at the fitted loadings."""
        tensor_input = self._validate_input(X)
        weights = self._resolve_entry_weights(entry_weights)
        return self.fit_.transform(tensor_input, entry_weights=weights)

    def _resolve_entry_weights(self, entry_weights: Any) -> Any:
        """Return `entry_weights` if given, and otherwise the weights that all fitted samples share.

        The fallback is needed because a pipeline passes its weights only to `fit`.
        """
        if entry_weights is not None or self.entry_weights_ is None:
            return entry_weights
        weights = validate_entry_weights(self.entry_weights_, self.fit_.layout)
        if weights.size == len(weights):  # One weight per sample does not change its scores.
            return None
        if (weights != weights[:1]).any():
            raise InputError(
                "entry_weights must be given for new samples, since those of the fit differ "
                "between its samples, but is None. In a pipeline, pass them by metadata routing."
            )
        return weights[:1]

    def inverse_transform(self, X: Any) -> Any:
        """Reconstruct the samples whose scores are `X`, of shape (n_samples, rank)."""
        check_is_fitted(self)
        factors_t = [validate_numeric_array("X", X).T, *(factor.T for factor in self.components_)]
        samples = reconstruct_cp_tensor(factors_t)
        device = Device.from_array(X)
        return samples if device is None else device.copy_to_device(samples)


class Tucker(_Decomposition):
    """A transformer whose output features are each sample's Tucker scores, or its core entries.

    Args:
        ranks: With an entry for every mode, the first is the number of scores. If that is None or
            left out, or `ranks` is one number, the features are each sample's entire core.
        ridge: As in `polyad.tucker`.
        tol: As in `polyad.tucker`.
        max_iter: As in `polyad.tucker`.

    Attributes:
        fit_: The `TuckerFit`.
        components_: The factors of modes 1 and above.
    """

    def __init__(
        self,
        ranks: Ranks = 2,
        *,
        ridge: float | None = None,
        tol: float = 1e-5,
        max_iter: int = 500,
    ) -> None:
        self.ranks = ranks
        self.ridge = ridge
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit a Tucker model to `X`, whose samples are on axis 0. `y` is ignored."""
        tensor_input = self._validate_input(X, is_fitting=True)
        data = validate_data(tensor_input)
        shape = data.problem.shape
        ranks = validate_ranks(self.ranks, data, skip_mode=0)
        if isinstance(self.ranks, Mapping) or np.size(np.array(self.ranks, object)) == len(shape):
            ranks = validate_ranks(self.ranks, data)
        self._outputs_cores = 0 not in ranks
        n_features = ranks.get(0) or prod(ranks.get(n, shape[n]) for n in range(1, len(shape)))
        # For cores, this rank loses nothing, and avoids an n_samples × n_samples identity matrix.
        ranks[0] = min(n_features, shape[0])
        fit = tucker(tensor_input, ranks, ridge=self.ridge, tol=self.tol, max_iter=self.max_iter)
        return self._store_fit(fit, n_features_out=n_features)

    def transform(self, X: Any) -> Any:
        """Return the scores or the flattened core of each new sample, as one row per sample."""
        tensor_input = self._validate_input(X)
        fit = cast("TuckerFit", self.fit_)
        if not self._outputs_cores:
            return fit.transform(tensor_input)
        cores = fit.compress(tensor_input)
        return cores.reshape(len(cores), -1)


class TensorKMeans(ClusterMixin, _Estimator):  # type: ignore[misc]
    """K-means with compressed centroids. The parameters are those of `polyad.cluster`.

    Attributes:
        clustering_: The `Clustering`.
        labels_: The cluster of each sample.
        cluster_centers_: The centroids.
        inertia_: The squared error.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        on: str = "slices",
        centroids: str = "tucker",
        ranks: Ranks | None = None,
        n_init: int = 10,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.on = on
        self.centroids = centroids
        self.ranks = ranks
        self.n_init = n_init
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the samples of `X`, which are on axis 0. `y` is ignored."""
        tensor_input = self._validate_input(X, is_fitting=True)
        self.clustering_ = cluster(tensor_input, mode=0, **self._build_fit_options())
        self.labels_ = self.clustering_.labels
        self.cluster_centers_ = self.clustering_.centroids
        self.inertia_ = self.clustering_.squared_error
        return self

    def predict(self, X: Any) -> Any:
        """Return the index of the nearest cluster of each sample, of shape (n_samples,)."""
        tensor_input = self._validate_input(X)
        return self.clustering_.predict(tensor_input)

    def score(self, X: Any, y: Any = None) -> float:
        """Return minus the sum of squared distances of the samples to their predicted centroids."""
        tensor_input = self._validate_input(X)
        clustering = self.clustering_
        # A sample with no observed entry has the label −1, and adds nothing in any cluster.
        labels = np.maximum(copy_to_host(clustering.predict(tensor_input)), 0)
        centroids = clustering.host_centroids
        data = NewSamples.from_input(
            tensor_input, None, clustering.layout, mode=0, dtype=centroids.dtype
        ).data
        # The centroids are the core of a Tucker model whose only factor is the one-hot labels.
        core = np.nan_to_num(centroids).astype(data.problem.dtype) / data.data_scale
        one_hot_labels = np.eye(clustering.n_clusters)[labels].astype(core.dtype)
        return -data.problem.compute_tucker_loss(core, {0: one_hot_labels}) * data.data_scale**2


class CenterScale(OneToOneFeatureMixin, TransformerMixin, _Estimator, auto_wrap_output_keys=None):  # type: ignore[misc, call-arg]
    """`polyad.preprocess` as a pipeline step, so that means and scales are estimated per fold.

    Args:
        center: Whether to centre across the samples.
        scale_within: The mode whose slices get a root mean square of 1.

    Attributes:
        preprocessing_: The `Preprocessing`.
    """

    _supports_sparse = False

    def __init__(self, *, center: bool = True, scale_within: int | str | None = None) -> None:
        self.center = center
        self.scale_within = scale_within

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate the means and scales of `X`, whose samples are on axis 0. `y` is ignored."""
        tensor_input = self._validate_input(X, is_fitting=True)
        _, self.preprocessing_ = preprocess(
            tensor_input, center_across=0 if self.center else None, scale_within=self.scale_within
        )
        return self

    def transform(self, X: Any) -> Any:
        """Return (X − means) / scales, as `Preprocessing.apply` does."""
        tensor_input = self._validate_input(X)
        return self.preprocessing_.apply(tensor_input, mode=0)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Accept and ignore a pipeline's output setting, since a DataFrame cannot hold a tensor."""
        return self

    def inverse_transform(self, X: Any) -> Any:
        """Return X·scales + means: preprocessed samples in their original units."""
        check_is_fitted(self)
        return self.preprocessing_.invert(X)
