"""Task names, and the keys under which an exported model's config records its origin."""

QUESTION_ANSWERING = "question-answering"
TEXT_CLASSIFICATION = "text-classification"
TOKEN_CLASSIFICATION = "token-classification"
EMBEDDING = "embedding"
IMAGE_CLASSIFICATION = "image-classification"
OBJECT_DETECTION = "object-detection"

TASKS = (
    QUESTION_ANSWERING,
    TEXT_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    EMBEDDING,
    IMAGE_CLASSIFICATION,
    OBJECT_DETECTION,
)

TASK_PARAMETER = "fastnn_task"
CHECKPOINT_PARAMETER = "fastnn_checkpoint"
FORMAT_PARAMETER = "fastnn_format"
