"""What GCP's errors look like. The client and a pool's head both read them."""

OVER_NAMED_QUOTA = r"Quota '([\w:-]+)' exceeded"
OVER_ANY_QUOTA = r"QUOTA_EXCEEDED|quotaExceeded"
# The provider often drops an error's code, so each pattern has GCP's prose as well.
OUT_OF_STOCK = [
    r"RESOURCE_POOL_EXHAUSTED|STOCKOUT|not have (enough|available) resources",
    r"(?<![Ss]ervice )is currently unavailable",
    r"failed to start due to preemption",
]
NOT_IN_ZONE = r"(Machine|Accelerator) type .* does not exist in zone|acceleratorTypes/\S+ was not found"
TRANSIENT = {
    "GCP is limiting requests": r"(?i)Error 429|rate ?_?limit ?_?exceeded|rate[ _]exceeded|per minute",
    "GCP had an error of its own": r"Error 5\d\d|response code 5\d\d|(?i:internal[ _]error|service is currently unav)",
    "a resource is not ready yet": r"resourceNotReady|RESOURCE_NOT_READY|' is not ready|concurrent policy changes",
    "the connection to GCP broke": r"(?i)connection reset|i/o timeout|handshake timeout|(:|unexpected) EOF\b",
    # The provider repeats a request that got no answer, and the repeat clashes with what the first one made.
    "a request's answer was lost": r"gp-[0-9a-f]{12}-\S+ already exists|bucket succeeded and you already own it",
}
NO_SUCH_ACCOUNT = (
    r"[Ss]ervice account \S+ does not exist|of type 'serviceAccount' was not found"
    r"|does not have access to service account|reading service account after creation"
)
