"""The exceptions and the warnings that polyad raises."""


class InputError(ValueError):
    """An argument is invalid. The message gives its name, and the expected and actual values."""


class MissingLibraryError(ModuleNotFoundError):
    """An optional dependency is not installed. The message gives the command that installs it."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it converged."""


class DegeneracyWarning(UserWarning):
    """Components of a CP fit grow and cancel each other, so they cannot be interpreted."""


class MisfitWarning(UserWarning):
    """Some samples do not follow the model or the correction that was applied to them."""
