"""OpenAI's files and batches: what creates a batch, and the objects that a client reads."""

from typing import Literal

from msgspec import Struct

from slackwater.core.holds import Hold
from slackwater.protocol.common.body import Body, optional, required
from slackwater.protocol.common.schedule import WINDOW, WINDOW_PATTERN, ScheduleFields
from slackwater.protocol.openai.response_objects import InputOutputUsage
from slackwater.protocol.openai.responses import METADATA, Metadata

MAX_FILE_BYTES = 1 << 30
MAX_LINES = 1_000_000
EXPIRY_RANGE_S = range(3600, 2_592_001)

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]


class ExpiresAfter(Body):
    anchor: Literal["created_at"] = required('"created_at"')
    seconds: int = required("a whole number from 3,600 to 2,592,000", ge=EXPIRY_RANGE_S[0], le=EXPIRY_RANGE_S[-1])


class NewBatch(ScheduleFields):
    input_file_id: str = required("the id of an uploaded file", max_length=256)
    endpoint: Endpoint = required("one of /v1/chat/completions, /v1/completions, /v1/responses and /v1/embeddings")
    completion_window: str = required(WINDOW, pattern=WINDOW_PATTERN)
    metadata: Metadata | None = optional(METADATA)
    output_expires_after: ExpiresAfter | None = optional('an object such as {"anchor": "created_at", "seconds": 3600}')


class BatchDetails(Struct):
    """The fields of `NewBatch` that are stored with the batch. Their names are the stored format, and OpenAI's."""

    input_file_id: str
    endpoint: Endpoint
    completion_window: str
    metadata: dict[str, str] | None


class LineError(Struct):
    """Stored as it is shown: the field names are both the stored format and OpenAI's."""

    code: str
    message: str
    param: str | None
    line: int | None

    @property
    def sentence(self) -> str:
        return f"Line {self.line}: {self.message}" if self.line else self.message


class LineErrors(Struct, tag_field="object", tag="list"):
    data: list[LineError]


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class BatchObject(BatchDetails, tag_field="object", tag="batch"):
    id: str
    model: str | None
    status: str
    request_counts: RequestCounts
    usage: InputOutputUsage
    errors: LineErrors | None
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    expires_at: int | None
    in_progress_at: int | None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    priority: int = 0
    """This and the fields after it are additions to OpenAI's."""
    not_before: int | None = None
    hold: Hold | None = None
    seconds_left: float | None = None
    warning: str | None = None


class FileObject(Struct, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"
    status_details: None = None


class DeletedFile(Struct, tag_field="object", tag="file"):
    id: str
    deleted: bool = True
