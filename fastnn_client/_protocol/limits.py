"""Sizes past which input is refused. docs/production.md states them."""

MESSAGE_BYTES = 2**31 - 1  # Triton's own limit, on both protocols
EVENT_BYTES = 64 * 2**20
DOCUMENT_BYTES = 64 * 2**20  # a reply of the control plane, or an error's body
HTTP_HEAD_BYTES = 2**20
LINE_BYTES = 64 * 2**20
NESTING_DEPTH = 64
IMAGE_PIXELS = 150_000_000
IMAGE_BYTES = 256 * 2**20
