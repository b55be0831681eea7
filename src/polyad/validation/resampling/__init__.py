"""Bootstrap confidence intervals for the factors of CP and PARAFAC2 fits."""
