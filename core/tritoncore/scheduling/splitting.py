"""`tritoncore.split_requests`: a request with more rows than `max_batch_size` runs in parts.

It counts as one request. Its parts are what is pending and executed, and only one more of them
than there are instances is there at a time, so other requests get in between.
"""

from collections.abc import Callable

from tritoncore.errors import ServingError
from tritoncore.messages import InferRequest, InferResponse, OnResponse
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.nesting import Nesting, cancel_children, join_parents
from tritoncore.scheduling.parts import CallInParts


def run_in_parts(whole: Job, enqueue: Callable[[Job], None], at_once: int) -> None:
    owner = whole.owner

    def submit(request: InferRequest, on_response: OnResponse) -> None:
        def on_end(response: InferResponse) -> None:
            siblings.discard(part)
            whole.started_ns = whole.started_ns or part.started_ns
            if response.error and not whole.finished_ns:
                whole.failure_reason = part.failure_reason
            if whole.cancelled:
                whole.respond()
            elif not whole.finished_ns:
                on_response(response)

        rows = next(t.shape[0] for n, t in request.inputs.items() if n in owner.signature.batched)
        part = Job(owner, request, whole.wanted, rows, on_end, None)
        part.batching_key, part.length = whole.batching_key, whole.length
        part.trace_parent, part.trace_state = whole.trace_parent, whole.trace_state
        part.nesting = Nesting((whole,))
        try:
            enqueue(part)
        except ServingError:
            whole.failure_reason = "REJECTED"
            raise
        [siblings] = join_parents(part)

    def answer(response: InferResponse) -> None:
        if response.error:
            whole.fail(response.error)
            cancel_children(whole)
        else:
            whole.respond(response.outputs, response.parameters)

    request = InferRequest(
        owner.name,
        whole.inputs,
        id=whole.id,
        parameters=whole.parameters,
        priority=whole.priority,
        timeout_us=whole.timeout_us,
        deadline_ns=whole.deadline_ns,
    )
    try:
        CallInParts(owner.signature, request, whole.rows, submit, answer).start(at_once)
    except ServingError:
        whole.finished_ns = whole.accepted_ns  # Its refusal is its only answer.
        cancel_children(whole)
        raise
