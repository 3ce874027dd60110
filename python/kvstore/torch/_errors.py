"""The errors and remedies that several of the wrapper's modules give."""

from kvstore import Error, ErrorCode

STEP_ON_WORKERS = 'step_on="workers" to DistributedOptimizer'
WEIGHTS_ONLY = "To take only its weights and tables, call the store's load before the wrapping."


def refused(message: str) -> Error:
    return Error(ErrorCode.FAILED_PRECONDITION, message)
