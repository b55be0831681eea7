"""Bounds on the minimum squared error of any CP or Tucker model of given ranks.

Throughout, J is the squared error ‖X − M‖² of a model M, and J_opt its infimum over the models of
the given ranks. The rank-r *tail* of a matrix is the sum of its squared singular values after the
r largest. By the Eckart–Young theorem it is the minimum squared error of any matrix of rank r.
"""
