"""Expected failures. Each message names the cause and, where there is one, the remedy."""


class MlxqError(Exception):
    """The base of every expected failure."""


class OptionError(MlxqError, ValueError):
    """A setting is invalid, or contradicts another."""


class QuantizationError(MlxqError, ValueError):
    """A tensor or layer cannot be quantized as asked."""


class SourceError(MlxqError):
    """A model or another input file is missing, damaged or unsupported."""


class OutputError(MlxqError):
    """The output cannot be written."""


class HubError(MlxqError):
    """The Hugging Face Hub refused a request or could not be reached."""


class RankError(MlxqError):
    """Another rank of a shared job died, or was given a different job."""


class MlxqWarning(UserWarning):
    """The work went on, but not quite as asked, or with a poor result."""
