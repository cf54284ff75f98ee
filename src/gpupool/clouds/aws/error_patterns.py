"""What AWS's errors look like. The client and a pool's head both read them."""

OVER_CPU_QUOTA = r"VcpuLimitExceeded|InstanceLimitExceeded|MaxSpotInstanceCountExceeded"
OVER_ANY_QUOTA = r"\b(?!Request)\w+LimitExceeded"
DENIED = r"UnauthorizedOperation|AccessDenied"
OUT_OF_STOCK = (
    r"Insufficient\w*Capacity|UnfulfillableCapacity|ReservationCapacityExceeded|\bUnsupported(?=:)"
    r"|SpotMaxPriceTooLow|Server\.SpotInstance(Termination|Shutdown)"
)
TRANSIENT = {
    "AWS is throttling requests": (
        r"RequestLimitExceeded|RequestResourceCountExceeded|Throttl\w+|TooManyRequests\w*|SlowDown|retry quota exceeded"
    ),
    "AWS had a fault": (
        r"(?<!Client\.)\bInternal(Error|Failure)|ServerInternal|Service(Unavailable|Failure)|RequestTimeout"
        r"|StatusCode: 5\d\d|\bUnavailable(?=:)"
    ),
    "the connection to AWS broke": r"connection reset|i/o timeout|closed network connection|(:|unexpected) EOF\b",
    # The provider repeats a request that got no answer, and the repeat clashes with what the first one made.
    "a request's answer was lost": (
        r"\w*AlreadyExists|BucketAlreadyOwnedByYou|Invalid\w+\.Duplicate|InvalidSubnet\.Conflict"
        r"|Resource\.AlreadyAssociated|InstanceSessionsPerInstanceProfile"
    ),
    "AWS has not caught up with a change": (
        r"Invalid(?!AMI|CapacityReservation)[\w.]+\.NotFound|InvalidPlacementGroup\.(Unknown|InUse)"
        r"|Invalid IAM Instance Profile|has no associated IAM Roles|NoSuchEntity|NoSuchBucket\b|couldn't find resource"
        r"|ConflictException|ConcurrentModification|OperationAborted|IncorrectInstanceState"
        r"|Scheduler to assume the role"
    ),
}
