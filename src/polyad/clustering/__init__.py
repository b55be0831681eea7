"""K-means clustering of the slices of a tensor, with low-rank centroids (Ding et al.)."""
