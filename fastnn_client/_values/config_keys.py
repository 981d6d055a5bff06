"""The parameters under which an exported model's config records its origin."""

TASK_PARAMETER = "fastnn_task"
CHECKPOINT_PARAMETER = "fastnn_checkpoint"
FORMAT_PARAMETER = "fastnn_format"
VERSION_PARAMETER_PREFIX = "fastnn_version_"  # and the number: see VersionRecord
