# Serves a repository written by `fastnn export` in NVIDIA's container. See docs/serving.md.
#   TRITON_IMAGE=... MODEL_REPOSITORY=./models docker compose up
services:
  triton:
    # The tag 24.10-py3 holds Triton 2.51, the version of the local server.
    image: ${TRITON_IMAGE:?set it to the tritonserver image of NVIDIA's NGC catalog, such as its tag 24.10-py3}
    command: [tritonserver, --model-repository=/models]
    volumes:
      - type: bind
        source: ${MODEL_REPOSITORY:-./models}
        target: /models
        read_only: true
    ports:
      - "127.0.0.1:8000:8000" # HTTP
      - "127.0.0.1:8001:8001" # gRPC
      - "127.0.0.1:8002:8002" # metrics
    shm_size: 1gb
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8000/v2/health/ready"]
      interval: 10s
      start_period: 2m
    # With the NVIDIA Container Toolkit, this gives the models a GPU:
    # gpus: all
