# Serves a repository written by `fastnn export` in NVIDIA's container. See docs/serving.md.
#   TRITON_IMAGE=... MODEL_REPOSITORY=./models docker compose up
services:
  triton:
    # Take a tag from 25.01 on: earlier ones can crash when a gRPC call is cancelled.
    image: ${TRITON_IMAGE:?set it to the tritonserver image of NVIDIA's NGC catalog, such as its tag 25.07-py3}
    # From 26.04 on, add --allow-client-shm=true for clients with shared_memory=True.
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
    ipc: host # for shared_memory=True, and room for Python models
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8000/v2/health/ready"]
      interval: 10s
      start_period: 2m
    # With the NVIDIA Container Toolkit, this gives the models a GPU:
    # gpus: all
