"""Tucker fits: the HOSVD and HOOI for complete data, and Levenberg–Marquardt for weighted data."""
