"""The result of `cluster`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from polyad.algebra import Array
from polyad.bounds.api import to_squared_lower_bound
from polyad.clustering.centroids import compute_dense_error_reductions
from polyad.clustering.embedding import SpectralEmbedding
from polyad.fitting.records import Record, parse_integers
from polyad.fitting.results import Result
from polyad.fitting.scoring import NewSamples
from polyad.fitting.tables import build_long_table, build_slice_table
from polyad.models.layout import Layout
from polyad.problems.validated_data import INCOMPLETE_DATA_MESSAGE
from polyad.summary import Summary, format_count, format_numbers, format_shape
from polyad.threads import thread_budget

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Clustering(Result):
    """A partition of the slices along one mode into clusters, with their centroids.

    Attributes:
        layout: The shape, labels and missing entries of the data.
        mode: The mode whose slices were clustered.
        host_labels: `labels` as a NumPy array, whatever the data's array library and device.
        host_centroids: `centroids` as a NumPy array.
        ranks: The centroids' Tucker rank in each other mode, or None if they have rank one.
        relative_error: ‖X − model‖ / ‖X‖.
        relative_lower_bound: A lower bound on the relative error of any clustering with as many
            centroids of this kind. None if values are missing.
        norm: ‖X‖.
        history: The relative error after each iteration.
        space: With `on="factor"`, the spectral embedding in which `predict` assigns new slices.
    """

    # The attributes that --json prints, in order.
    json_fields: ClassVar[tuple[str, ...]] = (
        "n_clusters", "mode", "on", "ranks", "relative_error", "squared_error", "lower_bound",
        "labels", "centroids",
    )  # fmt: skip

    kind = "clustering"

    layout: Layout
    mode: int
    host_labels: Array
    host_centroids: Array
    ranks: tuple[int, ...] | None
    relative_error: float
    relative_lower_bound: float | None
    norm: float
    history: Array
    space: SpectralEmbedding | None = None

    @property
    def on(self) -> str:
        """The source of the labels, as in `cluster`: "slices" or "factor"."""
        return "slices" if self.space is None else "factor"

    @property
    def labels(self) -> Any:
        """Each slice's cluster, numbered by first occurrence, or −1 for an unobserved slice."""
        return self.layout.convert_to_input_backend(self.host_labels)

    @property
    def centroids(self) -> Any:
        """The centroids, as slices along `mode`: `centroids.take(labels, mode)` models the data."""
        return self.layout.convert_to_input_backend(self.host_centroids)

    @property
    def n_clusters(self) -> int:
        """The number of clusters, none of which is empty."""
        return int(self.host_centroids.shape[self.mode])

    @property
    def lower_bound(self) -> float | None:
        """`relative_lower_bound` as a squared error, or None if values are missing."""
        if self.relative_lower_bound is None:
            return None
        return to_squared_lower_bound(self.relative_lower_bound, self.norm)

    def predict(self, X: Any, *, mask: Any = None) -> Any:
        """Return the nearest cluster of each slice of `X` along `mode`, or −1 if it is unobserved.

        Args:
            X: New slices, with the clustered data's size in every mode except `mode`.
            mask: True where X was observed.
        """
        with thread_budget.acquire_threads():
            data = NewSamples.from_input(
                X, mask, self.layout, self.mode, self.host_centroids.dtype
            ).data.to_dense()
            if self.space is None:
                centroids = np.nan_to_num(self.host_centroids).astype(data.problem.dtype)
                # Scaling to a maximum of 1 keeps the squares within the float range.
                centroid_scale = float(abs(centroids).max()) or 1.0
                error_reductions = compute_dense_error_reductions(
                    centroids / centroid_scale,
                    self.mode,
                    data.problem,
                    data_scale=data.data_scale / centroid_scale,
                )
            else:
                error_reductions = self.space.compute_error_reductions(
                    data.problem, self.mode, data.data_scale
                )
        layout = data.layout
        labels = layout.drop_unobserved(self.mode, error_reductions.argmax(axis=0))
        return layout.convert_to_input_backend(layout.insert_unobserved(self.mode, labels, -1))

    def build_summary(self) -> Summary:
        """Return the summary: the errors, any lower bound, and the cluster sizes and labels."""
        title = (
            f"{format_count(self.n_clusters, 'cluster')} of the {len(self.host_labels)} slices "
            f"along {self.layout.format_mode_name(self.mode)} "
            f"of a {format_shape(self.shape)} tensor"
        )
        squared_error_text = f"{self.squared_error:.6g}"
        notes = []
        if self.lower_bound is None:
            notes.append(
                "The lower bound is left out, since X has missing values. "
                f"{INCOMPLETE_DATA_MESSAGE}"
            )
        else:
            squared_error_text += f" (none is below {self.lower_bound:.6g})"

        fields = dict(self.layout.get_summary_fields())
        if self.space is not None:
            fields["on"] = "the factor, which minimises another error"
        fields |= {
            "centroids": "rank one" if self.ranks is None else f"Tucker, of ranks {self.ranks}",
            "relative error": f"{self.relative_error:.6g}",
            "squared error": squared_error_text,
            "sizes": format_numbers(np.bincount(self.host_labels[self.host_labels >= 0])),
            "labels": format_numbers(self.host_labels, limit=20),
        }
        return Summary(title, fields, notes)

    def to_tables(self) -> list[tuple[str, "pd.DataFrame"]]:
        """Return the tables "cluster" (each slice's label) and "centroid" (in long format)."""
        import pandas as pd  # noqa: PLC0415

        layout = self.layout
        axis_indexes: list[Any] = [
            pd.Index(layout.get_coordinates(mode), name=dim) for mode, dim in enumerate(layout.dims)
        ]
        axis_indexes[self.mode] = pd.RangeIndex(self.n_clusters, name="cluster")
        return [
            ("cluster", build_slice_table(layout, self.mode, {"cluster": self.host_labels})),
            build_long_table("centroid", self.host_centroids, axis_indexes),
        ]

    def to_export_record(self) -> Record:
        """Return the base record plus the labels, centroids, ranks, bound and any embedding."""
        header = {
            "mode": self.mode,
            "ranks": self.ranks,
            "relative_lower_bound": self.relative_lower_bound,
        }
        arrays = {"labels": self.host_labels, "centroids": self.host_centroids}
        if self.space is not None:
            arrays |= self.space._asdict()
        return super().to_export_record() | Record(header, arrays)

    @classmethod
    def _read_fields(cls, record: Record, layout: Layout) -> dict[str, Any]:
        """Read the constructor's arguments from `record`, adding the labels and centroids."""
        mode = record.read_field("mode", layout.resolve_mode, f"a mode of the shape {layout.shape}")
        labels = record.read_array("labels", (layout.shape[mode],), "i")
        centroid_shape = list(layout.shape)
        centroid_shape[mode] = int(labels.max()) + 1
        embedding = None
        if "centres" in record.arrays:
            embedding = SpectralEmbedding(*map(record.read_array, SpectralEmbedding._fields))
        return super()._read_fields(record, layout) | {
            "mode": mode,
            "host_labels": labels,
            "host_centroids": record.read_array("centroids", tuple(centroid_shape), "fc"),
            "ranks": record.read_optional_field("ranks", parse_integers, "a list of ranks"),
            "relative_lower_bound": record.read_optional_field(
                "relative_lower_bound", float, "a number"
            ),
            "space": embedding,
        }
