# The services that the compose files share. This file is not run by itself.
services:
  router:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    init: true
    restart: unless-stopped
    # The drain, seven seconds around it, and time to close the store.
    stop_grace_period: 90s
    environment:
      ROLLOUT_ROUTER_DRAIN_TIMEOUT: 60
      ROLLOUT_ROUTER_ADMIN_KEY: ${ROLLOUT_ROUTER_ADMIN_KEY:?choose one, for example with `openssl rand -hex 24`}
      ROLLOUT_ROUTER_MODEL: &model ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      ROLLOUT_ROUTER_PUBLIC_URL: ${ROLLOUT_ROUTER_PUBLIC_URL:-}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - data:/data
      - &checkpoints ${CHECKPOINTS:-checkpoints}:/checkpoints:ro

  sglang:
    image: lmsysorg/sglang:v0.5.23
    init: true
    restart: unless-stopped
    entrypoint: [python3, -m, sglang.launch_server]
    command:
      - --model-path
      - *model
      - --host=0.0.0.0
      - --port=30000
      - --tp-size=${GPUS:-1}
      - --incremental-streaming-output
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - models:/root/.cache/huggingface
      - *checkpoints
    ipc: host
    ulimits:
      memlock: -1
    healthcheck:
      # /health samples a token, and so fails during a pause.
      test: [CMD, curl, --fail, --silent, --output, /dev/null, "http://127.0.0.1:30000/model_info"]
      interval: 10s
      start_period: 1h
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS:-1}
              capabilities: [gpu]
