"""Construction of MATLAB objects for `scipy.io.savemat`."""

import numpy as np
import scipy.io


def build_matlab_object(class_name, **fields):
    """Return a MATLAB object of class `class_name` with the given fields."""
    record = np.empty((1, 1), [(name, object) for name in fields])
    record[0, 0] = tuple(fields.values())
    return scipy.io.matlab.MatlabObject(record, class_name)
