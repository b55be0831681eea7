"""Accuracy of CP components: performance index, certificates and Cramér–Rao bounds.

The definitions are those of Comon et al., "Performance index for tensor polyadic decompositions".
"""
