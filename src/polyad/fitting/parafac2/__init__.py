"""PARAFAC2: Xₖ ≈ Bₖ diag(aₖ) Cᵀ, with scores aₖ, profiles Bₖ for each slice k, and loadings C."""
