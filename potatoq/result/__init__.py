"""Handles on the results of tasks and groups."""

from potatoq.protocol.results import ResultBase
from potatoq.result.guards import allow_join_result, assert_will_not_block, denied_join_result
from potatoq.result.sets import GroupResult, ResultSet, result_from_tuple
from potatoq.result.single import AsyncResult, EagerResult

__all__ = [
    "AsyncResult",
    "EagerResult",
    "GroupResult",
    "ResultBase",
    "ResultSet",
    "allow_join_result",
    "assert_will_not_block",
    "denied_join_result",
    "result_from_tuple",
]
